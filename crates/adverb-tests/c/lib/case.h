// Named cases, each run by one or more sides in fresh processes.
//
// Every side runs the whole body. A block under ON() runs on one side while the others wait, so a
// case between two processes reads from top to bottom, in the order in which things happen.
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

enum { REQUESTER, RESPONDER, MAX_SIDES = 256 };

// A case is named FILE/NAME, without the file's folder and extension.
#define GROUP_CASE(name, sides) \
    static void case_##name(void); \
    __attribute__((constructor)) static void add_##name(void) { \
        add_case(__FILE__, #name, sides, case_##name); \
    } \
    static void case_##name(void)
#define PAIR_CASE(name) GROUP_CASE(name, 2)
#define CASE(name) GROUP_CASE(name, 1)

#define ON(who) \
    for (bool once = true; once; once = false, meet()) \
        if (side == (who))

// Evaluates an expression, so that a failure inside it is reported at this line.
#define HERE(...) (set_place(__FILE__, __LINE__), (__VA_ARGS__))

#define CHECK(condition) HERE(require(condition, #condition))
#define CHECK_EQ(found, expected) HERE(require_equal(found, expected, #found))
// For a call that returns zero or an errno.
#define OK(call) CHECK_EQ(call, 0)
// For calls that return an object, or else NULL with errno set.
#define MADE(call) HERE((__typeof__(call))require_made(call, #call))
#define REFUSED(call, error) (CHECK((call) == NULL), CHECK_EQ(errno, error))

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PAGE getpagesize()

// Which side this is, and how many the case has.
extern _Thread_local int side;
extern int sides;

// Waits for every side.
void meet(void);
// Gives `count` bytes to every side, and fills `all` with each side's in turn.
void gather(const void *mine, size_t count, void *all);
// Swaps a value with the other side of a pair.
uint64_t swap(uint64_t mine);
// Says that this side will end within the case, by a signal or with status 0.
void leave_early(void);
// Kills this side as a crash would. The sides that remain must not meet again.
_Noreturn void die(void);
// The same after a delay, whatever this side is doing by then.
void die_in(double seconds);
// Sets what this side does over and over while it waits under --polling.
void while_waiting(void (*poll)(void *), void *argument);

// A clock in seconds, and how long to wait for something that must happen.
double now(void);
#define PATIENCE patience
extern double patience;

void add_case(const char *file, const char *name, int sides, void (*body)(void));
void set_place(const char *file, int line);
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void require(bool holds, const char *what);
void require_equal(int64_t found, int64_t expected, const char *what);
void *require_made(void *object, const char *what);
