// The C library's walks of a tree.
#include <fts.h>
#include <ftw.h>
#include <string.h>
#include <unistd.h>

#include "case.h"

// The first is walked by the C library itself, and the second by its stand-in.
#define PLAIN "/sys/devices/system/cpu/cpu0"
#define DETOUR "/sys/class/infiniband/../../devices/system/cpu/cpu0"

static unsigned long digest;
static int counters, has_changed_directory;

static void note(const char *name, int kind, int level) {
    for (digest = digest * 31 + kind * 16 + level; *name; name++)
        digest = digest * 31 + *name;
}

static int visit(const char *path, const struct stat *status, int kind, struct FTW *at) {
    const char *name = path + at->base;
    note(name, kind, at->level);
    counters += !strcmp(name, "port_xmit_data") && S_ISREG(status->st_mode);
    if (has_changed_directory && kind == FTW_F)
        OK(access(name, F_OK));
    if (kind == FTW_D && !strcmp(name, "system"))
        return FTW_SKIP_SUBTREE;
    return strcmp(name, "level") ? FTW_CONTINUE : FTW_SKIP_SIBLINGS;
}

static unsigned long by_nftw(const char *root, int flags) {
    digest = counters = 0;
    has_changed_directory = flags & FTW_CHDIR;
    OK(nftw(root, visit, 8, flags | FTW_PHYS | FTW_ACTIONRETVAL));
    return digest;
}

static int by_name(const FTSENT **one, const FTSENT **other) {
    return strcmp((*one)->fts_name, (*other)->fts_name);
}

static unsigned long by_fts(char *root) {
    digest = counters = 0;
    FTS *walk = MADE(fts_open((char *[]){root, NULL}, FTS_PHYSICAL, by_name));
    for (FTSENT *entry; (entry = fts_read(walk));) {
        note(entry->fts_name, entry->fts_info, entry->fts_level);
        counters += !strcmp(entry->fts_name, "port_xmit_data") && !access(entry->fts_accpath, R_OK);
        if (entry->fts_info == FTS_D && !strcmp(entry->fts_name, "index0"))
            OK(fts_set(walk, entry, FTS_SKIP));
        else if (entry->fts_info == FTS_D)
            for (FTSENT *child = fts_children(walk, 0); child; child = child->fts_link)
                note(child->fts_name, child->fts_info, child->fts_level);
    }
    OK(fts_close(walk));
    return digest;
}

CASE(a_walk_is_the_same_as_the_c_librarys) {
    CHECK_EQ(by_nftw(DETOUR, 0), by_nftw(PLAIN, 0));
    CHECK_EQ(by_nftw(DETOUR, FTW_DEPTH), by_nftw(PLAIN, FTW_DEPTH));
    CHECK_EQ(by_fts(DETOUR), by_fts(PLAIN));
}

CASE(a_walk_of_a_parent_finds_the_device) {
    by_nftw("/sys/devices", 0);
    CHECK_EQ(counters, 1);
    by_nftw("/sys/devices/pci00ad:10", FTW_CHDIR);
    CHECK_EQ(counters, 1);
    by_fts("/sys/devices");
    CHECK_EQ(counters, 1);
}
