# shellcheck shell=bash
# What the scripts beside this one share. Each is given a directory for what it installs, and runs there.
set -euo pipefail
umask 022
# shellcheck disable=SC2034
repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
cd "${1:?usage: scripts/test-applications ${0##*/}}"
failures=0

# Runs the function `NAME`, which installs something, unless it has succeeded here before.
once() {
    [[ ! -e $1.done ]] || return 0
    local status
    set +e
    (set -e; "$1") >"$1.log" 2>&1
    status=$?
    set -e
    ((status == 0)) || { tail -n 30 "$1.log" >&2; exit 1; }
    touch "$1.done"
}

# Runs apt-get on another release or architecture, from this machine's mirror:
# debian ARCHITECTURE RELEASE ARGUMENT...
debian() {
    local lists mirror kind=deb
    [[ $3 != source ]] || kind=deb-src
    lists=$(mktemp -d)
    mkdir "$lists/"{lists,parts}
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    echo "$kind [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >"$lists/list"
    local apt=(apt-get -qq -o Dir::Etc::sourcelist="$lists/list" -o Dir::Etc::sourceparts="$lists/parts"
        -o Dir::State::lists="$lists/lists" -o Dir::Cache="$lists" -o APT::Sandbox::User="$(id -un)"
        -o APT::Architecture="$1" -o APT::Architectures="$1" -o Debug::NoLocking=true)
    "${apt[@]}" update
    "${apt[@]}" "${@:3}"
    rm -r "$lists"
}

# The same on Debian testing, for this machine.
debian_testing() {
    debian "$(dpkg --print-architecture)" testing "$@"
}

# Unpacks a source package of Debian testing as PACKAGE-VERSION.
debian_source() {
    debian_testing source "$1"
}

# Installs packages of conda-forge: conda_forge DIRECTORY PACKAGE...
conda_forge() {
    micromamba create --yes --quiet --prefix "$PWD/$1" -c conda-forge "${@:2}"
}

# Runs a command with no privilege, in a new home directory, on a host that has only loopback and
# eth0 at 192.0.2.1. Whatever it leaves running is killed.
isolated() {
    local home status=0 user=()
    home=$(mktemp -d /tmp/adverb-home-XXXXXX)
    ((EUID != 0)) || { chown nobody "$home"; user=(setpriv --reuid nobody --regid nogroup --clear-groups); }
    env -i -C "$home" PATH="$PATH:/usr/sbin" HOME="$home" TMPDIR="$home" "${user[@]}" \
        timeout -s KILL "${LIMIT:-300}" \
        unshare --map-current-user --keep-caps --net --pid --fork --mount-proc --kill-child sh -ec '
            ip link set lo up
            ip link add eth0 up type veth peer name switch0
            ip link set switch0 up
            ip address add 192.0.2.1/24 dev eth0
            setpriv --inh-caps -all --ambient-caps -all "$@"' - "$@" </dev/null || status=$?
    rm -rf "$home"
    return $status
}

# Runs an isolated command, which must succeed and print TEXT: check TITLE TEXT COMMAND...
# Its output is kept in a file. ONLY, a regular expression, selects checks by title.
check() {
    local title=$1 text=$2 output
    [[ $title =~ ${ONLY:-} ]] || return 0
    if output=$(isolated "${@:3}" 2>&1 | tr -d '\0' | tee "${title//[^[:alnum:]]/_}.out") && [[ $output == *"$text"* ]]; then
        echo "ok      $title$(sed -n 's/^adverb\(: bytes: \)/\1/p' <<<"$output")"
    else
        echo "FAILED  $title"
        tail -n 30 <<<"$output" | sed 's/^/        /'
        failures=$((failures + 1))
    fi
}

# Ends the script, with a failure if any check failed.
finish() {
    exit $((failures > 0))
}
