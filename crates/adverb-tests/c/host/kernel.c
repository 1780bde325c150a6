// What holds on a kernel's device under our drivers. It needs root.
#include <unistd.h>

#include "work.h"

// Linux refuses a command by write() from then on. The stock rxe driver's doorbell is one.
CASE(commands_survive_a_change_of_user) {
    struct end *e = opened(.region_access = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS);
    OK(setuid(65534));
    perform(connect_end(add_qp(e)), WRITE);
}

CASE(a_current_kernel_needs_no_fork_init) {
    CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
    OK(ibv_fork_init());
}
