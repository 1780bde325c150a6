// The C library's path functions, on the redirected paths and on all others.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "case.h"

#define DEVICE "/sys/class/infiniband/adverb0"
#define FUNCTION "/sys/devices/pci00ad:10/00ad:10:00.0"
#define NODE "/dev/infiniband/uverbs0"

// UCX declares these itself, since no installed header does.
int ibv_read_sysfs_file(const char *dir, const char *file, char *buf, size_t size);
const char *ibv_get_sysfs_path(void);

static void expect_text(FILE *file, const char *text) {
    char found[64] = {0};
    CHECK_EQ(fread(found, 1, sizeof found - 1, MADE(file)), strlen(text));
    OK(strcmp(found, text));
}

CASE(files_open) {
    expect_text(fopen(DEVICE "/node_type", "r"), "1: CA\n");
    expect_text(fdopen(open(DEVICE "/node_type", O_RDONLY), "r"), "1: CA\n");
    expect_text(fdopen(openat(-1, DEVICE "/node_type", O_RDONLY), "r"), "1: CA\n");
    int port = open(DEVICE "/ports/1/", O_DIRECTORY);
    expect_text(fdopen(openat(port, "state", O_RDONLY), "r"), "4: ACTIVE\n");
    OK(chdir(DEVICE));
    expect_text(fopen("ports/1/pkeys/0", "r"), "0xffff\n");
}

CASE(errors_are_the_kernels) {
    REFUSED(fopen(DEVICE "/absent", "r"), ENOENT);
    REFUSED(fopen(DEVICE "/node_type/", "r"), ENOTDIR);
    REFUSED(fopen(DEVICE "/node_type", "w"), EACCES);
    REFUSED(opendir("/sys/class/infiniband/adverb1"), ENOENT);
}

CASE(the_node_is_a_character_device) {
    struct stat status;
    struct statx extended;
    OK(access(NODE, R_OK | W_OK));
    CHECK(!stat(NODE, &status) && S_ISCHR(status.st_mode));
    CHECK(!statx(-1, NODE, 0, STATX_TYPE, &extended) && S_ISCHR(extended.stx_mode));
    // Programs built before glibc 2.33 call this in place of stat.
    int (*old_stat)(int, const char *, struct stat *) = MADE(dlsym(RTLD_DEFAULT, "__xstat"));
    CHECK(!old_stat(0, NODE, &status) && S_ISCHR(status.st_mode));
}

CASE(directories_list_and_resolve) {
    struct dirent **entries;
    CHECK_EQ(scandir("/sys/class/infiniband", &entries, NULL, alphasort), 3);
    OK(strcmp(entries[2]->d_name, "adverb0"));
    char *through_verbs = MADE(realpath("/sys/class/infiniband_verbs/uverbs0/device", NULL));
    OK(strcmp(through_verbs, MADE(realpath(DEVICE "/device", NULL))));
}

CASE(paths_resolve_to_where_linux_has_them) {
    char path[256];
    OK(strcmp(MADE(realpath(DEVICE "/../..", NULL)), FUNCTION));
    OK(strcmp(MADE(realpath(DEVICE "/device/subsystem/..", NULL)), "/sys/bus"));
    OK(access("/sys/class/net/../infiniband/../net/lo", F_OK));
    int classes = open("/sys/class", O_DIRECTORY);
    OK(fchdir(openat(classes, "infiniband/adverb0/device", O_DIRECTORY)));
    OK(strcmp(MADE(getcwd(path, sizeof path)), FUNCTION));
    REFUSED(getcwd(path, strlen(FUNCTION)), ERANGE);
    struct stat above, devices;
    OK(fstatat(dup(open(".", O_DIRECTORY)), "../..", &above, 0));
    OK(stat("/sys/devices", &devices));
    CHECK(above.st_dev == devices.st_dev && above.st_ino == devices.st_ino);
}

static int count_named(DIR *directory, const char *name) {
    int count = 0;
    rewinddir(directory);
    for (struct dirent *entry; (entry = readdir(directory));)
        count += !strcmp(entry->d_name, name);
    return count;
}

static int is_about_rdma(const struct dirent *entry) {
    return !strncmp(entry->d_name, "infiniband", 10);
}

CASE(parents_list_ours_among_their_own) {
    DIR *classes = MADE(fdopendir(open("/sys/class", O_DIRECTORY)));
    CHECK_EQ(count_named(classes, "infiniband"), 1);
    CHECK_EQ(count_named(classes, "infiniband_verbs"), 1);
    CHECK_EQ(count_named(classes, "net"), 1);
    OK(closedir(classes));
    CHECK_EQ(count_named(MADE(opendir("/sys/bus/pci/devices")), "00ad:10:00.0"), 1);
    struct dirent **entries;
    CHECK_EQ(scandir("/dev", &entries, is_about_rdma, alphasort), 1);
    glob_t found;
    OK(glob("/sys/cl*/infini*/*/ports/*/state", 0, NULL, &found));
    CHECK_EQ(found.gl_pathc, 1);
    OK(strcmp(found.gl_pathv[0], DEVICE "/ports/1/state"));
}

CASE(a_devices_own_paths_lead_to_it) {
    struct ibv_device *device = MADE(ibv_get_device_list(NULL))[0];
    char text[16];
    CHECK_EQ(ibv_read_sysfs_file(device->ibdev_path, "node_type", text, sizeof text), 5);
    CHECK_EQ(ibv_read_sysfs_file(device->dev_path, "ibdev", text, sizeof text), 7);
    OK(strcmp(text, device->name));
    CHECK_EQ(
        ibv_read_sysfs_file(ibv_get_sysfs_path(), "class/infiniband_verbs/abi_version", text, 2),
        1);
    CHECK_EQ(ibv_read_sysfs_file(device->dev_path, "ibdev", text, 7), -1);
}

CASE(other_paths_keep_their_arguments_and_errors) {
    struct stat status;
    umask(0);
    OK(fstat(open("created", O_CREAT | O_EXCL, 0642), &status));
    CHECK_EQ(status.st_mode & 0777, 0642);
    OK(unlink("created"));
    const char *volatile nowhere = NULL;
    CHECK(access(nowhere, F_OK) == -1 && errno == EFAULT);
    // A first use of a hook must not disturb the loader's pending message, or errno.
    CHECK(!dlopen("libabsent.so", RTLD_NOW));
    errno = EDOM;
    OK(euidaccess("/", F_OK));
    CHECK(errno == EDOM && dlerror());
}

static void *open_for_ever(void *fifo) {
    open(fifo, O_RDONLY);
    return NULL;
}

CASE(a_thread_can_be_cancelled_in_open) {
    pthread_t thread;
    void *result;
    OK(mkfifo("fifo", 0600));
    OK(pthread_create(&thread, NULL, open_for_ever, "fifo"));
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
    OK(unlink("fifo"));
}
