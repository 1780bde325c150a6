// Opens the first device through the library that it was linked to, and prints its name.
#include <infiniband/verbs.h>
#include <stdio.h>

int main(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
    if (!context)
        return 1;
    puts(ibv_get_device_name(*devices));
    ibv_free_device_list(devices);
    return ibv_close_device(context);
}
