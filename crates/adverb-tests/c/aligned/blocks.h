// Page-aligned allocations, which must act as private memory whether or not peers can map them.
//
// With NOT_SHAREABLE set, the cases expect the allocator's own memory.
#pragma once

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "work.h"

enum { KIB = 1 << 10, MIB = 1 << 20, SIZE = 64 * KIB };

// A block filled from `seed`, of the expected kind. A device must be open.
uint8_t *filled_block(size_t size, uint64_t seed);
bool is_shared(const void *address);
bool should_be_shared(void);
// The wait status of a child.
int status_of(pid_t child);
// Whether a child is killed as it reads the byte, or else writes it.
bool faults(volatile uint8_t *byte, bool write);
// The bytes that the process's blocks take in their file.
size_t bytes_in_file(void);
