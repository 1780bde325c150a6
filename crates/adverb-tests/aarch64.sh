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
# EFA has no connections, which the trial needs, and Debian 12's bnxt_re driver adds wrongly.
for nic in irdma bnxt_re qedr mlx5; do adverb doctor --nic $nic || status=1; done
for nic in irdma qedr mlx5; do adverb doctor --nic $nic --driver stock || status=1; done
exit $status
