//! What the survey would make of a program and of the libraries that it links.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, ensure};
use pindown_hal::{Hazard, Hooks};

use super::{Finding, Status};

/// These release memory only through libc's functions, which are always hooked.
const GLIBC: [&str; 2] = ["libc.so.6", "libpthread.so.0"];

/// A finding for each file that has calls of its own, and then the verdict. It runs none of their code.
pub(super) fn all(program: &Path, has_userfaultfd: bool) -> anyhow::Result<Vec<Finding>> {
    let (mut findings, mut worst) = (Vec::new(), Hazard::None);
    let files = files_of(program).with_context(|| format!("cannot survey {program:?}"))?;
    for file in &files {
        let survey = File::open(file).and_then(Hooks::survey_file);
        let (hooked, hazard) = survey.with_context(|| format!("cannot survey {file:?}"))?;
        worst = worst.max(hazard);
        if hazard != Hazard::None {
            let status = if has_userfaultfd { Status::Note } else { Status::Problem };
            let fix = "build that file to call libc, or run where userfaultfd is allowed";
            let fix = if has_userfaultfd { "build that file to call libc" } else { fix };
            findings.push(
                Finding::ok("code", hazard.blame(format_args!("{file:?}")))
                    .unless(false, status, fix),
            );
        } else if hooked != 0 {
            findings.push(Finding::ok(
                "code",
                format_args!("{file:?} has {hooked} memory calls of its own, which get hooks"),
            ));
        }
    }
    let verdict = match (worst, has_userfaultfd) {
        (Hazard::None, _) => "hooks alone are exact, until it uses an io_uring or loads more code",
        (Hazard::Discards, true) => "it needs userfaultfd, and a hit makes no system call",
        (Hazard::Remaps, true) => "it needs userfaultfd, and a hit costs a system call",
        (_, false) => "it needs userfaultfd, so on this host nothing is cached",
    };
    findings
        .push(Finding::ok("program", format_args!("{} files surveyed: {verdict}", files.len())));
    Ok(findings)
}

fn files_of(program: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let path =
        std::env::var_os("PATH").filter(|_| program.components().count() == 1 && !program.exists());
    let found = path.and_then(|it| {
        std::env::split_paths(&it).map(|it| it.join(program)).find(|it| it.is_file())
    });
    let program = found.as_deref().unwrap_or(program).canonicalize()?;
    ensure!(program.is_file(), "it is no file");
    let listed =
        Command::new("ldd").arg(&program).env("LC_ALL", "C").output().context("cannot run ldd")?;
    ensure!(
        listed.status.success(),
        "it is a script, or is linked statically and so can have no hooks; for a script, name its interpreter"
    );
    let mut files = vec![program];
    for line in String::from_utf8_lossy(&listed.stdout).lines().map(str::trim) {
        let (name, place) = line.split_once(" => ").unwrap_or((line, line));
        ensure!(
            place != "not found",
            "it needs {name}, which is not found; set LD_LIBRARY_PATH as the job does"
        );
        let path = place.rsplit_once(" (0x").map(|(path, _)| path).filter(|it| it.contains('/'));
        files.extend(path.filter(|_| !GLIBC.contains(&name)).map(PathBuf::from));
    }
    Ok(files)
}
