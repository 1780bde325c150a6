//! `adverb run` and `adverb env` as commands, and what an installation holds.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::harness::{Sandbox, repository};

#[test]
fn run_becomes_the_program() {
    let sandbox = Sandbox::new();
    let process = sandbox.run("sh -c").arg(r#"echo $$ "$0" "$1"; exit 7"#).arg("--link").arg("a b");
    let process = process.spawn();
    let id = process.id().as_raw_nonzero();
    let output = process.finish();
    assert_eq!((output.status.code(), output.stdout), (Some(7), format!("{id} --link a b\n")));
    let killed = sandbox.run("sh -c").arg("kill -PIPE $$").finish();
    assert_eq!(killed.status.signal(), Some(rustix::process::Signal::PIPE.as_raw()));
}

#[test]
fn failures_to_start_have_their_own_statuses() {
    let sandbox = Sandbox::new();
    // A directory that cannot be searched does not turn "not found" into "not permitted".
    fs::create_dir(sandbox.path("closed")).unwrap();
    fs::set_permissions(sandbox.path("closed"), Permissions::from_mode(0o600)).unwrap();
    let missing = sandbox.plain("env PATH=closed ./adverb run no-such-program").finish();
    assert_eq!(missing.status.code(), Some(127));
    assert_eq!(missing.reasons(), [r#"adverb: cannot run "no-such-program": command not found"#]);
    assert_eq!(sandbox.run("/etc/passwd").finish().status.code(), Some(126));
    let misconfigured = sandbox.run("true").env("ADVERB_LINK", "token-ring").finish();
    assert_eq!(misconfigured.status.code(), Some(125));
    assert!(
        misconfigured.stderr.contains(r#"ADVERB_LINK: "token-ring" is not one of ib, roce, iwarp"#)
    );
}

#[test]
fn an_option_beats_its_variable_and_an_outer_run() {
    let sandbox = Sandbox::new();
    let link = |command: &str| {
        let job = sandbox.plain(&format!("{command} printenv ADVERB_LINK"));
        job.env("ADVERB_LINK", " RoCE\r").succeeds().stdout
    };
    assert_eq!(link("adverb run"), "roce\n");
    assert_eq!(link("adverb run --link IB"), "ib\n");
    assert_eq!(link("adverb run --link ib adverb run"), "ib\n");
    assert_eq!(link("adverb run --link ib adverb run --link roce"), "roce\n");
}

#[test]
fn values_are_read_as_people_type_them() {
    let sandbox = Sandbox::new();
    let home = format!("{}", sandbox.path("mine").display());
    for (options, variable, value) in [
        (&["--seed", " 7\r"][..], "ADVERB_SEED", "7"),
        (&["--nic", "efa", "--nic", " MLX5"], "ADVERB_NIC", "mlx5"),
        (&["--fault", "loss=1%", "--fault", "delay=1ms"], "ADVERB_FAULT", "loss=1%,delay=1ms"),
        (&["--fabric=~/mine"], "ADVERB_FABRIC", &home),
        (&["--net", "lo", "adverb", "run", "--net", ""], "ADVERB_NET", ""),
    ] {
        let job = options.iter().fold(sandbox.plain("adverb run"), |job, option| job.arg(option));
        assert_eq!(job.arg("printenv").arg(variable).succeeds().stdout, format!("{value}\n"));
    }
}

#[test]
fn a_script_from_windows_is_told_what_is_missing() {
    let sandbox = Sandbox::new();
    let script = r"printf '#!/bin/sh\r\n' >job; chmod +x job; adverb run ./job";
    let output = sandbox.plain("sh -c").arg(script).finish();
    assert!(output.stderr.contains(r#"its interpreter "/bin/sh\r" was not found"#));
}

#[test]
fn output_that_cannot_be_written_is_no_panic() {
    let sandbox = Sandbox::new();
    for command in ["env", "stat", "inject port-up", "doctor", "matrix true"] {
        let full = sandbox.plain("sh -c").arg(format!("adverb {command} >/dev/full")).finish();
        assert_eq!(full.status.code(), Some(125));
        assert!(full.stderr.contains("writing to standard output: No space left"));
    }
    let unread = "mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; adverb stat >&4; echo $?";
    sandbox.plain("sh -c").arg(unread).succeeds().assert_prints("141").assert_unremarked();
}

#[test]
fn env_gives_a_shell_the_nic_and_keeps_text_as_text() {
    let sandbox = Sandbox::new();
    let fabric = "it's $(touch oops) `touch oops`;";
    let script = r#"eval "$(adverb env --fabric "$0")"; echo "$ADVERB_FABRIC"; ibv_devinfo"#;
    let output = sandbox.plain("sh -ec").arg(script).arg(fabric).succeeds();
    output.assert_prints(&format!("{}\n", sandbox.path(fabric).display())).assert_prints("adverb0");
    assert!(!sandbox.path("oops").exists());
}

#[test]
fn the_libraries_go_elsewhere_when_home_is_unfit() {
    let sandbox = Sandbox::new();
    for (name, mode) in [("read-only", 0o555), ("open to all", 0o777), ("a:colon", 0o1777)] {
        fs::create_dir(sandbox.path(name)).unwrap();
        fs::set_permissions(sandbox.path(name), Permissions::from_mode(mode)).unwrap();
    }
    for home in ["read-only", "read-only/absent", "open to all", "a:colon"] {
        let job = sandbox.run("sh -c").arg("echo $LD_PRELOAD; ibv_devices");
        let output = job.env("HOME", sandbox.path(home)).succeeds();
        output.assert_prints("/adverb-cache-").assert_prints("adverb0").assert_unremarked();
    }
}

#[test]
fn the_libraries_avoid_a_mount_that_is_noexec_or_full() {
    let sandbox = Sandbox::new();
    for (name, options) in [("noexec", "noexec,mode=700"), ("full", "size=4k,mode=700")] {
        let script = format!(
            "mkdir {name}; mount -t tmpfs -o {options} none {name}
            XDG_CACHE_HOME=$PWD/{name} adverb run sh -c 'echo $LD_PRELOAD; ibv_devices'"
        );
        let output = sandbox.plain("unshare -rm sh -ec").arg(script).succeeds();
        output.assert_prints("/.cache/adverb/").assert_prints("adverb0").assert_unremarked();
    }
}

#[test]
fn a_library_that_was_cleaned_away_comes_back() {
    let sandbox = Sandbox::new();
    let preload = sandbox.run("printenv LD_PRELOAD").succeeds().stdout;
    fs::remove_file(preload.split(':').next().unwrap()).unwrap();
    sandbox.run("ibv_devices").succeeds().assert_prints("adverb0");
}

#[test]
#[ignore = "it is slow, and scripts/test --all runs it"]
fn the_package_works_by_itself() {
    let sandbox = Sandbox::new();
    let mut package = Command::new(repository().join("scripts/package"));
    let built = package.arg(sandbox.path("adverb")).arg(sandbox.path("")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let path = String::from_utf8(built.stdout).unwrap();
    sandbox.plain(&format!("dpkg-deb -x {path} root")).succeeds();
    sandbox.plain("env root/usr/bin/adverb run ibv_devinfo").succeeds().assert_prints("adverb0");

    let unpack = "mkdir local; tar -xf adverb-*.tar.gz -C local; diff -r local root/usr";
    sandbox.plain("sh -ec").arg(unpack).succeeds();

    let page = sandbox.plain("zcat root/usr/share/man/man1/adverb-run.1.gz").succeeds();
    page.assert_prints(r"\-\-fabric");
    let complete = "source root/usr/share/bash-completion/completions/adverb
        COMP_WORDS=(adverb run --link r) COMP_CWORD=3; _adverb adverb r --link; echo $COMPREPLY";
    assert_eq!(sandbox.plain("bash -c").arg(complete).succeeds().stdout, "roce\n");
}
