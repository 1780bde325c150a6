# shellcheck shell=sh
# What scripts/test-aarch64 runs in its guest, as an ordinary user.
status=0
set -f

check() {
    echo "\$ adverb test $*"
    adverb test --quiet "$@" || status=1
}

huge='*/gigabyte_* */largest_*'
# shellcheck disable=SC2086 # The patterns are separate words.
{
    check -- conformance
    check --direct off --link roce -- conformance
    check -- behaviour --skip $huge
    check --direct off --link roce -- behaviour --skip $huge
    check -- pinned
    check --link roce -- rdmacm --skip 'iwarp/*'
    check --link roce -- rsockets
}
# EFA has no connections, which the doctor's trial needs.
for nic in irdma bnxt_re qedr mlx5; do
    for driver in rust stock; do
        adverb doctor --nic $nic --driver $driver || status=1
    done
done
exit $status
