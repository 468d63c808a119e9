# Shared by the service scripts; source it, do not run it.
# shellcheck shell=bash
set -euo pipefail
LATEST=
# Programs that Debian lacks are installed here, and reused by later runs.
: "${TB_TOOLS:=${XDG_CACHE_HOME:-$HOME/.cache}/batch-registry-tests}"

die() { echo "${0##*/}: $*" >&2; exit 1; }

# Run a command while no other test process installs anything. The subshell keeps the lock from the daemons.
locked() { mkdir -p "$TB_TOOLS" && (flock 9 && "$@" 9>&-) 9>"$TB_TOOLS/install.lock"; }

# Install the Debian packages that are missing, without starting their system daemons.
need_apt() { locked install_missing "$@"; }

install_missing() {
    local pkg missing=() policy=/usr/sbin/policy-rc.d
    for pkg in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$pkg" 2>/dev/null) == installed ]] || missing+=("$pkg")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) && command -v apt-get >/dev/null || die "needs root and apt-get to install ${missing[*]}"
    echo "installing ${missing[*]}" >&2
    (
        if [[ ! -e $policy ]]; then
            trap 'rm -f "$policy"' EXIT
            printf '#!/bin/sh\nexit 101\n' >"$policy" && chmod +x "$policy"
        fi
        export DEBIAN_FRONTEND=noninteractive
        apt-get -o DPkg::Lock::Timeout=600 update || true # old lists may still do
        apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "${missing[@]}"
    ) >"$DIR/log/install.out" 2>&1 || die "apt failed, see $DIR/log/install.out"
}

# Print the first of N consecutive free loopback ports (below the ephemeral range). A daemon binds
# them seconds later, so each of pytest's processes picks from a thousand of its own.
free_ports() {
    python3 - "$1" <<'PY'
import contextlib, os, random, socket, sys
first = 20000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw11")[2:]) % 12)
for _ in range(100):
    base = random.randrange(first, first + 1000 - int(sys.argv[1]))
    with contextlib.suppress(OSError), contextlib.ExitStack() as held:
        for port in range(base, base + int(sys.argv[1])):
            held.enter_context(socket.socket()).bind(("127.0.0.1", port))
        print(base)
        break
else:
    sys.exit("no free ports")
PY
}

# The schedulers listen on every interface. Preloading DIR/loopback.so turns that into
# 127.0.0.1. The library takes itself out of the environment, so jobs do not inherit it.
build_loopback() {
    need_apt gcc libc6-dev
    cc -shared -fPIC -o "$DIR/loopback.so" -x c - <<'C'
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
__attribute__((constructor)) static void forget(void) { unsetenv("LD_PRELOAD"); }
int bind(int fd, const struct sockaddr *addr, socklen_t len) {
    struct sockaddr_in in;
    if (addr->sa_family == AF_INET && len >= sizeof in) {
        in = *(const struct sockaddr_in *)addr;
        if (in.sin_addr.s_addr == INADDR_ANY) in.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &in, sizeof in);
    }
    return syscall(SYS_bind, fd, addr, len);
}
C
}

# Start time of a live process; with the pid it identifies the process even after pid reuse.
born() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

alive() {
    local pid since
    [[ -f $DIR/pids/$1 ]] && read -r pid since <"$DIR/pids/$1" &&
        [[ -n $since && $(born "$pid") == "$since" ]]
}

# spawn NAME COMMAND...: run COMMAND detached, log it to DIR/log/NAME.out, remember its pid.
spawn() {
    local name=$1 && shift
    (cd "$DIR" && exec setsid "$@") </dev/null >>"$DIR/log/$name.out" 2>&1 &
    echo "$! $(born $!)" >"$DIR/pids/$name"
    LATEST=$name
}

# halt NAME...: SIGTERM what spawn started, then SIGKILL it if it is still there after 10 s.
halt() {
    local name pid tick
    for name in "$@"; do
        if alive "$name"; then
            read -r pid _ <"$DIR/pids/$name"
            kill "$pid" && kill -CONT "$pid" 2>/dev/null || true
            for ((tick = 0; tick < 100; tick++)); do alive "$name" || break; sleep 0.1; done
            if alive "$name"; then kill -KILL "$pid" || true; fi
        fi
        rm -f "$DIR/pids/$name"
    done
}

# discard NAME...: SIGKILL at once, for a daemon that is slow to save a state that nobody will read.
discard() {
    local name pid
    for name in "$@"; do
        if alive "$name" && read -r pid _ <"$DIR/pids/$name"; then kill -KILL "$pid" || true; fi
    done
    halt "$@"
}

# patiently SECONDS COMMAND...: repeat COMMAND until it succeeds. Fail when time is up, or when
# the daemon spawned last has died.
patiently() {
    local deadline=$((SECONDS + $1)) && shift
    until "$@" >"$DIR/log/wait.out" 2>&1; do
        ((SECONDS < deadline)) && { [[ -z $LATEST ]] || alive "$LATEST"; } || return 1
        sleep 0.2
    done
}

await() { patiently 90 "$@" || die "not ready: '$*' keeps failing, see $DIR/log"; }

# write_env NAME=VALUE...: write DIR/env and apply it here too.
write_env() {
    local pair
    for pair in "$@"; do printf 'export %s=%q\n' "${pair%%=*}" "${pair#*=}"; done >"$DIR/env"
    export "${@?}"
}

# main "VERB|VERB" VERB DIR: call cmd_VERB. A start that fails stops what it had started.
main() {
    local verbs=$1 verb=${2:-} file
    [[ $# == 3 && "|$verbs|" == *"|$verb|"* ]] || die "usage: ${0##*/} $verbs DIR"
    DIR=$(realpath -m "$3")
    [[ $DIR =~ ^[A-Za-z0-9_./-]{2,80}$ ]] || die "DIR must be a plain path of at most 80 characters"
    if [[ $verb == start ]]; then
        [[ -d $DIR/pids || -z $(ls -A "$DIR" 2>/dev/null) ]] || die "$DIR is not empty"
        mkdir -p "$DIR/log" "$DIR/pids"
        for file in "$DIR"/pids/*; do ! alive "${file##*/}" || die "already running in $DIR"; done
        trap 'echo "start failed, see $DIR/log" >&2; cmd_stop' EXIT
        cmd_start
        trap - EXIT
        echo "ready: source $DIR/env"
    elif [[ -d $DIR/pids ]]; then
        # shellcheck source=/dev/null
        [[ ! -f $DIR/env ]] || source "$DIR/env"
        "cmd_${verb//-/_}"
    else
        [[ $verb == stop ]] || die "nothing was started in $DIR"
    fi
}
