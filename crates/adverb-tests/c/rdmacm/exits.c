// However a process ends, its peer loses nothing that has completed, and hears that it is gone.
#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link.h"

// Enough round trips for an ACK to wait for a reply that could carry it.
enum { ROUNDS = 50 };

// The client sends and the server replies. Each has a receive posted before and after.
static void ping_pong(struct link *l, int rounds) {
    for (int round = 0; round < rounds; round++) {
        if (side == CLIENT)
            post(l->e);
        received(l->e, 0);
        receive(l->e);
        if (side == SERVER)
            post(l->e);
        sent(l->e, 0);
    }
}

static struct link *ready(void) {
    struct link *l = established(TERMS(), TERMS());
    receive(l->e);
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
    meet();
    return l;
}

// The server polls one last message, and the client must see it succeed. True for the server.
static bool took_last_message(struct link *l) {
    if (side == SERVER)
        leave_early();
    side == CLIENT ? perform(l->e) : received(l->e, 0);
    return side == SERVER;
}

#define EXIT_CASE(name, ...) \
    PAIR_CASE(name) { \
        struct link *l = ready(); \
        ping_pong(l, ROUNDS); \
        if (took_last_message(l)) { \
            __VA_ARGS__; \
            fail("the process goes on"); \
        } \
        hear(l->channel, DISCONNECTED, 0); \
    }

// A program that fails unless it has all its arguments and its variable. Some go on the stack.
#define SHELL \
    "sh", "-c", "test \"$*/$V\" = '1 2 3 4 5 6/7'", "sh", "1", "2", "3", "4", "5", "6", NULL
static char *arguments[] = {SHELL}, *variables[] = {"V=7", NULL};

EXIT_CASE(by_exit, exit(0))
EXIT_CASE(by__exit, _exit(0))
EXIT_CASE(by__Exit, _Exit(0))
EXIT_CASE(by_quick_exit, quick_exit(0))
EXIT_CASE(by_abort, abort())
EXIT_CASE(by_assert, assert(side == CLIENT))
EXIT_CASE(by_raise, raise(SIGTERM))
EXIT_CASE(by_execl, putenv(*variables), execl("/bin/sh", SHELL))
EXIT_CASE(by_execlp, putenv(*variables), execlp("sh", SHELL))
EXIT_CASE(by_execle, execle("/bin/sh", SHELL, variables))
EXIT_CASE(by_execv, putenv(*variables), execv("/bin/sh", arguments))
EXIT_CASE(by_execvp, putenv(*variables), execvp("sh", arguments))
EXIT_CASE(by_execve, execve("/bin/sh", arguments, variables))
EXIT_CASE(by_execvpe, execvpe("sh", arguments, variables))
EXIT_CASE(by_fexecve, fexecve(open("/bin/sh", O_RDONLY), arguments, variables))
EXIT_CASE(by_execveat, execveat(AT_FDCWD, "/bin/sh", arguments, variables, 0))

static void exit_at_once(int signal) {
    _exit(signal != SIGALRM);
}

// The signal most likely interrupts the NIC itself.
PAIR_CASE(by_a_handler_while_polling) {
    struct link *l = ready();
    if (side == SERVER) {
        leave_early();
        signal(SIGALRM, exit_at_once);
        ualarm(5000, 0);
        for (struct ibv_wc wc;;)
            CHECK_EQ(ibv_poll_cq(l->e->recv_cq, 1, &wc), 0);
    }
    hear(l->channel, DISCONNECTED, 0);
}

PAIR_CASE(before_accepting) {
    struct link *l = requested(TERMS());
    if (side == SERVER) {
        leave_early();
        _exit(0);
    }
    hear(l->channel, REJECTED, rejection(l, REJECTED_BY_PROGRAM));
}

PAIR_CASE(a_crash_loses_no_ack_of_a_receiver_that_does_not_reply) {
    struct link *l = ready();
    ON(SERVER)
        leave_early();
    if (took_last_message(l))
        kill(getpid(), SIGSEGV);
}

// A DREQ would have come before the messages that were sent after it.
static void expect_connected(struct link *l) {
    ping_pong(l, ROUNDS);
    ON(CLIENT)
        expect_unreadable(l->channel->fd);
}

PAIR_CASE(a_failed_exec_and_children_end_nothing) {
    struct link *l = ready();
    ON(SERVER) {
        FAILS(execl("/nonexistent", SHELL), ENOENT);
        FAILS(execve("/", arguments, variables), EACCES);
        OK(raise(SIGCHLD));
        FAILS(waitpid(-1, NULL, __WALL | WNOHANG), ECHILD);
        if (!vfork())
            _exit(0);
        if (!vfork())
            _exit(execve("/bin/sh", arguments, variables));
        if (!fork())
            exit(0);
        for (int status; wait(&status) > 0;)
            CHECK_EQ(status, 0);
    }
    expect_connected(l);
}

static struct link *lasting;

static void use_at_exit(void) {
    expect_connected(lasting);
    leave_early();
}

PAIR_CASE(an_early_exit_handler_still_has_the_connection) {
    if (side == SERVER)
        atexit(use_at_exit);
    lasting = ready();
    if (side == SERVER)
        exit(0);
    expect_connected(lasting);
    hear(lasting->channel, DISCONNECTED, 0);
}

// The client never reads the server's replies, so on iWARP its end resets the connection.
PAIR_CASE(completed_sends_outlive_their_sender) {
    enum { SENDS = 24, SIZE = 32768 };
    struct link *l = ready();
    for (int i = 1; i < SENDS; i++)
        receive(l->e, .length = SIZE);
    meet();
    if (side == CLIENT) {
        leave_early();
        for (int i = 0; i < SENDS; i++)
            post(l->e, .length = i ? SIZE : LENGTH);
        for (int i = 0; i < SENDS; i++)
            sent(l->e, 0);
        exit(0);
    }
    for (int i = 0; i < SENDS; i++) {
        received(l->e, 0);
        post(l->e);
    }
    hear(l->channel, DISCONNECTED, 0);
}
