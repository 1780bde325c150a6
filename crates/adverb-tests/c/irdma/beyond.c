// Refusals that the stock driver leaves to the device, or makes only in some releases.
#include "work.h"

CASE(length_that_a_fragment_cannot_hold_is_refused) {
    CHECK_EQ(try_post(connected(), .length = 1u << 31), EINVAL);
}
