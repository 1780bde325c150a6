//! The examples, each between two processes, and the crate as a dependency.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::fixture::{Outcome, scratch};

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// `cargo test` builds the examples, unless it is told to build just some targets.
pub fn example(name: &str) -> PathBuf {
    let program = env::current_exe().unwrap().with_file_name("../examples").join(name);
    assert!(program.exists(), "run `cargo build -p adverb --examples` first");
    program
}

/// Runs a program on a fabric of its own, within a time limit, and returns what it printed.
#[track_caller]
fn run(program: &Path, arguments: &[&str], directory: &Path) -> String {
    let (fabric, mut command) = (scratch(), Command::new("timeout"));
    command.arg("600").arg(program).args(arguments).current_dir(directory);
    let output = command.env("ADVERB_FABRIC", fabric.path().join("fabric")).output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_example_does_its_job() -> Outcome {
    let expected = [
        ("async_echo", "16 clients each had 100 messages echoed"),
        ("file_copy", "the hashes match"),
        ("hello", "the client wrote: hello, RDMA"),
        ("key_value", "3000 lookups were right"),
        ("ping_pong", "5000 round trips"),
        ("rping_peer", "10 pings came back unchanged"),
    ];
    let entries = fs::read_dir(repository().join("crates/adverb/examples"))?;
    assert_eq!(
        entries.filter(|entry| entry.as_ref().unwrap().path().is_file()).count(),
        expected.len()
    );
    for (name, words) in expected {
        let output = run(&example(name), &[], scratch().path());
        assert!(output.contains(words), "{name} printed {output:?}");
    }
    Ok(())
}

#[test]
fn a_copied_file_is_the_same() -> Outcome {
    for len in [0, 256 << 10, 5_000_001] {
        let (directory, bytes) =
            (scratch(), (0..len).map(|index| (index % 251) as u8).collect::<Vec<_>>());
        fs::write(directory.path().join("a"), &bytes)?;
        run(&example("file_copy"), &["--from", "a", "--to", "b"], directory.path());
        assert!(fs::read(directory.path().join("b"))? == bytes);
    }
    Ok(())
}

const HELLO: &str = include_str!("../../examples/hello.rs");

#[test]
fn the_readme_has_the_example() -> Outcome {
    assert!(HELLO.lines().count() <= 30);
    assert!(fs::read_to_string(repository().join("README.md"))?.contains(HELLO));
    Ok(())
}

#[test]
#[ignore = "it is slow, and scripts/test --all runs it"]
fn a_new_crate_runs_the_readme_example_from_a_git_url() -> Outcome {
    // A repository of the working tree. Its path is fixed so that cargo keeps one copy of it.
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dependent");
    let origin = kept.join("adverb.git");
    fs::create_dir_all(&origin)?;
    let git = |arguments: &str| {
        let tree = format!("--work-tree={}", repository().display());
        let identity = "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false";
        let rest = identity.split(' ').chain(arguments.split(' '));
        run(
            "git".as_ref(),
            &["--git-dir=.", &tree].into_iter().chain(rest).collect::<Vec<_>>(),
            &origin,
        )
    };
    run("git".as_ref(), &["init", "--quiet", "--bare"], &origin);
    git("add --all :/Cargo.toml :/crates");
    if !git("diff --cached --name-only").is_empty() {
        git("commit --quiet --no-verify --message=Snapshot");
    }

    let (outside, cargo) = (scratch(), Path::new(env!("CARGO")));
    run(cargo, &["init", "--name=hello", "--vcs=none"], outside.path());
    fs::write(outside.path().join("src/main.rs"), HELLO)?;
    // So that the versions are those that have been downloaded already.
    fs::copy(repository().join("Cargo.lock"), outside.path().join("Cargo.lock"))?;
    run(cargo, &["add", "adverb", &format!("--git=file://{}", origin.display())], outside.path());
    let target = format!("--target-dir={}", kept.join("target").display());
    assert_eq!(run(cargo, &["run", &target], outside.path()), "the client wrote: hello, RDMA\n");
    Ok(())
}
