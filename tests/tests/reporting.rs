//! The log, the report and publishing do no harm to the program that has them on.
//!
//! `shell/cli/tests/operator.rs` checks what they say.

use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::{env, fs, io, process};

use pindown::{LogLevel, Monitor, Settings};
use pindown_hal::Publication;
use pindown_tests::{
    Buffer, entries, in_child, isolated, numbering, stderr_of, take_over_descriptors, under, until,
};

fn everything_on(report: impl Into<PathBuf>) -> Settings {
    let mut settings = under(Monitor::Auto);
    (settings.log, settings.report, settings.publish) =
        (LogLevel::Debug, Some(report.into()), true);
    settings
}

fn published_by(pid: u32) -> Option<String> {
    Some(Publication::all().unwrap().iter().find(|it| it.pid == pid)?.read()?.1)
}

fn has_published(words: &str) -> bool {
    published_by(process::id()).is_some_and(|text| text.contains(words))
}

#[test]
fn a_forked_child_neither_publishes_nor_writes_its_parents_report() {
    isolated(|| {
        let path = env::temp_dir().join(format!("pindown-report-{}", process::id()));
        let mut settings = everything_on(&path);
        settings.log = LogLevel::Off;
        let (mut context, buffer) = (Some(numbering(&settings)), Buffer::new(1));
        drop(buffer.pin(context.as_ref().unwrap()).unwrap());
        until(|| has_published("\"misses\":1"));
        for closes in [false, true] {
            assert!(in_child(|| {
                assert_eq!(published_by(process::id()), None);
                context.take_if(|_| closes);
                process::exit(0);
            }));
        }
        assert!(!path.exists());
        drop(buffer.pin(context.as_ref().unwrap()).unwrap());
        until(|| has_published("\"hits\":1"));
        drop(context);
        assert!(fs::read_to_string(&path).unwrap().contains("\"hits\":1"));
        fs::remove_file(path).unwrap();
    });
}

#[test]
fn a_program_that_closes_descriptors_keeps_its_files_and_stays_in_view() {
    isolated(|| {
        let mut settings = everything_on("/dev/null");
        (settings.monitor, settings.log_file) = (Monitor::Manual, "/dev/null".into());
        let (context, buffer) = (numbering(&settings), Buffer::new(1));
        until(|| has_published("\"misses\":0"));
        let is_untouched = take_over_descriptors();
        drop(buffer.pin(&context).unwrap());
        until(|| has_published("\"misses\":1"));
        drop(context);
        is_untouched();
    });
}

#[test]
fn a_pipe_that_nobody_reads_raises_no_signal() {
    isolated(|| {
        assert!(in_child(|| {
            let (_, writer) = io::pipe().unwrap();
            // SAFETY: both descriptors are open, and the child has no handler to lose.
            unsafe {
                (libc::dup2(writer.as_raw_fd(), 2), libc::signal(libc::SIGPIPE, libc::SIG_DFL))
            };
            drop(Buffer::new(1).pin(&numbering(&everything_on("stderr"))).unwrap());
        }));
    });
}

#[test]
fn closing_leaves_no_thread_and_no_descriptor() {
    isolated(|| {
        let mut settings = everything_on("/dev/null");
        (settings.monitor, settings.log) = (Monitor::Manual, LogLevel::Off);
        let counts = || ["/proc/self/task", "/proc/self/fd"].map(entries);
        let before = counts();
        let contexts = [(); 2].map(|()| numbering(&settings));
        assert_eq!(counts()[0], before[0] + 2);
        drop(contexts);
        until(|| counts() == before);
    });
}

#[test]
fn a_release_writes_nothing_even_to_the_fullest_log() {
    isolated(|| {
        let log = stderr_of(|| {
            let (context, buffer) = (numbering(&everything_on("/dev/null")), Buffer::new(1));
            drop(buffer.pin(&context).unwrap());
            buffer.replace();
            io::Write::write_all(&mut io::stderr(), b"released\n").unwrap();
            assert_eq!(context.collect(), Ok(1));
        });
        let (before, after) = log.split_once("released\n").unwrap();
        assert!(before.ends_with("first_use\n") && after.contains("deregistered"), "{log}");
    });
}

#[test]
#[ignore = "needs root, to become other users: tests/run devices"]
fn another_user_sees_nothing() {
    isolated(|| {
        let (_context, pid) = (numbering(&everything_on("/dev/null")), process::id());
        until(|| has_published("hits"));
        let publication = Publication::all().unwrap().into_iter().find(|it| it.pid == pid).unwrap();
        assert!(in_child(|| {
            pindown_tests::limit_memlock(0);
            assert_eq!((published_by(pid), publication.read()), (None, None));
        }));
    });
}

#[test]
fn a_report_and_a_log_on_standard_output_follow_what_the_job_has_written() {
    let path = std::env::temp_dir().join(format!("pindown-output-{}", std::process::id()));
    isolated(|| {
        let file = std::fs::File::create(&path).unwrap();
        // SAFETY: both descriptors are open, and the text has that length.
        let say = |text: &str| unsafe { libc::write(1, text.as_ptr().cast(), text.len()) };
        // SAFETY: as above.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&file), 1) };
        let mut settings = pindown::Settings::default();
        settings.apply("report=/dev/stdout, log=info, log_file=/dev/stdout").unwrap();
        say("before\n");
        drop(numbering(&settings));
        say("after\n");
        let text = std::fs::read_to_string(&path).unwrap();
        std::fs::remove_file(&path).unwrap();
        let has_all = ["opened a context", "\"hits\""].iter().all(|it| text.contains(it));
        assert!(has_all && text.starts_with("before\n") && text.ends_with("\nafter\n"), "{text}");
    });
}
