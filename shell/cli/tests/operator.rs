//! What an operator learns about a slow job from the log, the report and `pindown top`.
//!
//! Each job is this file's `staged_job`, in a process that has only the operator's variables.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::{env, fs, ptr, thread};

use pindown::{Access, Context, Device, DeviceError, Keys, Registrar, Settings, Span};
use serde_json::{Value, json};

const BUFFER: usize = 64 << 10;
const HOSTILE: &str = "a\"b\\<c>&\u{1b}[31m\nd";

#[derive(Debug)]
struct Nothing;

impl Registrar for Nothing {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        Ok(Keys::numbered(pages.start() as u64))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        Ok(())
    }
}

fn map(address: *mut u8, len: usize, flags: i32, file: i32) -> *mut u8 {
    // SAFETY: it replaces only the job's own buffers.
    let mapped = unsafe { libc::mmap(address.cast(), len, 3, flags, file, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.cast()
}

/// Pins 20 buffers 10 times each, says so, and stays until its input ends.
#[test]
#[ignore = "the other tests run it"]
fn staged_job() {
    env::var_os("RAW_CODE").map(|_| pindown_hal::RawCode::load().unwrap());
    let Ok(stage) = env::var("STAGE") else { return };
    let settings = Settings::load().unwrap();
    let context = match &*stage {
        "own device" => Context::open(&settings),
        _ => Context::with_device(Device::custom(Nothing), &settings),
    };
    let (context, private) = (context.unwrap(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let start = if stage == "memfd" {
        let name = std::ffi::CString::new(HOSTILE).unwrap();
        // SAFETY: it makes a file of the job's own.
        let file = unsafe { libc::memfd_create(name.as_ptr(), 0) };
        // SAFETY: as above.
        assert_eq!(unsafe { libc::ftruncate(file, 40 * BUFFER as libc::off_t) }, 0);
        map(ptr::null_mut(), 40 * BUFFER, libc::MAP_SHARED, file)
    } else {
        map(ptr::null_mut(), 40 * BUFFER, private, -1)
    };
    for index in 0..200 {
        let buffer = start.wrapping_add(index % 20 * 2 * BUFFER);
        drop(context.pin(buffer, BUFFER, Access::REMOTE_WRITE).unwrap());
        if stage == "release" {
            map(buffer, BUFFER, private | libc::MAP_FIXED, -1);
        }
    }
    println!("\nstaged");
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    if stage == "exit" {
        std::process::exit(0);
    }
}

/// A directory of the calling test's own, which goes with this.
struct Directory(PathBuf);

impl Directory {
    fn new() -> Self {
        let name = format!("pindown {} {:?}", std::process::id(), thread::current().id());
        let path = env::temp_dir().join(name);
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().into()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

fn job(stage: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["staged_job", "--exact", "--ignored", "--nocapture"]).env_clear();
    command.env("STAGE", stage).envs(variables.iter().copied());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn start(command: &mut Command) -> Child {
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "staged"));
    child
}

/// Lets a job end, and returns its standard error.
fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn try_pindown(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_pindown")).args(arguments).env_clear().output().unwrap()
}

fn pindown(arguments: &[&str]) -> String {
    let output = try_pindown(arguments);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn in_top(pid: u32) -> Option<Value> {
    let top: Value = serde_json::from_str(&pindown(&["top", "--once", "--json"])).unwrap();
    top["processes"].as_array().unwrap().iter().find(|it| it["pid"] == pid).cloned()
}

/// Runs a job with everything on, checks that each outlet has `words` once, and returns its report.
fn everything_says(mut command: Command, words: &str) -> Value {
    let directory = Directory::new();
    command.envs([("PINDOWN_LOG", "warn"), ("PINDOWN_PUBLISH", "on"), ("PMIX_RANK", "7")]);
    let child = start(command.env("PINDOWN_REPORT", directory.path("%r-%p.json")));
    let (pid, top) = (child.id(), in_top(child.id()).unwrap());
    let (log, report) = (finish(child), directory.json(&format!("7-{pid}.json")));
    assert_eq!(log.lines().filter(|line| line.contains(words)).count(), 1, "{log}");
    assert!(log.lines().all(|line| line.contains(&format!(" pid {pid} rank 7] "))), "{log}");
    for it in [&top, &report] {
        assert!(format!("{}{}", it["advice"], it["fallbacks"]).contains(words), "{it:#}");
        assert_eq!(it["hits"].as_u64().unwrap() + it["misses"].as_u64().unwrap(), 200);
    }
    assert_eq!(top["misses_by_cause"], report["misses_by_cause"]);
    report
}

#[test]
fn nothing_is_said_or_shown_unless_asked() {
    let child =
        start(&mut job("loop", &[("PINDOWN_MAX_BYTES", "256k"), ("PINDOWN_MAX_BITES", "1")]));
    assert_eq!(in_top(child.id()), None);
    assert_eq!(finish(child), "");
}

#[test]
fn code_that_switches_the_cache_off_in_a_container_is_named() {
    let mut command = job("loop", &[("RAW_CODE", "1")]);
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_userfaultfd as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the child makes only system calls, on its own copy of the filter.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program);
            Ok(())
        })
    };
    let report = everything_says(command, "pindown doctor PROGRAM");
    assert_eq!(report["misses_by_cause"]["no_monitor"], 200);
    assert!(report["fallbacks"].to_string().contains("raw-code"), "{report:#}");
    let report = everything_says(job("loop", &[("PINDOWN_LEAVE_PINNED", "off")]), "cache is off");
    assert_eq!(report["misses_by_cause"]["cache_off"], 200);
}

#[test]
fn a_budget_that_thrashes_is_named_with_one_that_would_do() {
    for (name, small) in [("max_bytes", "256k"), ("max_regions", "4")] {
        let variable = format!("PINDOWN_{}", name.to_uppercase());
        let report = everything_says(job("loop", &[(&variable, small)]), "thrashes");
        assert_eq!(report["misses_by_cause"]["first_use"], 20);
        assert_eq!(report["misses_by_cause"]["capacity"], report["misses"].as_u64().unwrap() - 20);
        assert_eq!(report["working_set_bytes"], 20 * BUFFER);

        let advice = report["advice"][0].as_str().unwrap();
        let enough = advice.split_once(&format!("{name}=")).unwrap().1.split(' ').next().unwrap();
        let text =
            finish(start(&mut job("loop", &[(&variable, enough), ("PINDOWN_REPORT", "stderr")])));
        assert!(text.contains("180 hits, 20 misses") && !text.contains("thrashes"), "{text}");
    }
}

#[test]
fn buffers_that_are_released_after_each_use_are_named() {
    let report = everything_says(job("release", &[]), "released and then registered again");
    assert_eq!(report["misses_by_cause"]["released"], 180);
}

#[test]
fn a_fallback_and_an_unknown_variable_are_named() {
    everything_says(job("loop", &[("PINDOWN_MAX_BITES", "1")]), "PINDOWN_MAX_BITES");
    let report = everything_says(job("own device", &[]), "not using verbs");
    assert!(report["advice"].to_string().contains("no RDMA device is in use"));
    assert_ne!(report["backend"], "verbs");
    assert!(report["registration_seconds"].as_f64().unwrap() > 0.0);
}

#[test]
fn memory_that_is_never_cached_is_named_and_its_name_stays_text() {
    let report = everything_says(job("memfd", &[]), "is never cached");
    assert_eq!(report["misses_by_cause"]["shared_mapping"], 200);
    // Some kernels escape the line's end themselves.
    let name = report["mappings"][0]["name"].as_str().unwrap().replace("\\012", "\n");
    assert!(name.contains(HOSTILE), "{name:?}");

    let (directory, on) =
        (Directory::new(), [("PINDOWN_PUBLISH", "on"), ("PINDOWN_REPORT", "stderr")]);
    let child = start(job("memfd", &on).env("PINDOWN_LOG", "debug"));
    let (table, metrics) = (pindown(&["top", "--once"]), pindown(&["top", "--prometheus"]));
    let row = table.lines().find(|line| line.trim().starts_with(&format!("{} ", child.id())));
    assert!(row.unwrap().contains("shared_mapping") && row.unwrap().contains("[31m"), "{table}");
    let sample = format!("pindown_mapping_misses_total{{pid=\"{}\",", child.id());
    let sample = metrics.lines().find(|line| line.starts_with(&sample)).unwrap();
    assert!(sample.contains(r#"memfd:a\"b\\<c>&"#) && sample.ends_with("\"} 200"), "{sample}");

    let (file, plot) = (directory.path("report.json"), directory.path("plot.svg"));
    fs::write(&file, report.to_string()).unwrap();
    let (text, plot) =
        (pindown(&["report", &file, "--plot", &plot]), fs::read_to_string(plot).unwrap());
    assert!(plot.contains("&lt;c&gt;&amp;") && !plot.contains("<c>"));
    for output in [finish(child), table, metrics, text, plot] {
        assert!(output.contains("[31m") && !output.contains('\u{1b}'), "{output}");
        assert!(!output.lines().any(|line| line.starts_with("d ")), "{output}");
    }
}

#[test]
fn a_job_that_exits_without_closing_has_a_report_and_a_log_file() {
    let directory = Directory::new();
    let (report, log) = (directory.path("report.json"), directory.path("100%%.log"));
    let variables =
        [("PINDOWN_REPORT", &*report), ("PINDOWN_LOG", "info"), ("PINDOWN_LOG_FILE", &log)];
    assert_eq!(finish(start(&mut job("exit", &variables))), "");
    assert_eq!(directory.json("report.json")["hits"], 180);
    assert!(fs::read_to_string(directory.path("100%.log")).unwrap().contains("back end custom"));

    let nowhere = directory.path("missing/report.json");
    let said = finish(start(&mut job("exit", &[("PINDOWN_REPORT", &nowhere)])));
    assert!(said.contains("cannot write the report") && said.contains(&nowhere), "{said}");
}

#[test]
fn a_killed_job_leaves_top_and_a_stopped_one_stays() {
    let mut child = start(&mut job("loop", &[("PINDOWN_PUBLISH", "on")]));
    assert_eq!(in_top(child.id()).unwrap()["pinned_bytes"], 20 * BUFFER);
    // SAFETY: it is this test's child.
    unsafe { libc::kill(child.id() as i32, libc::SIGSTOP) };
    assert_eq!(in_top(child.id()).unwrap()["hits"], 180);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(in_top(child.id()), None);
}

#[test]
fn report_sums_the_ranks_and_points_out_the_odd_one() {
    let directory = Directory::new();
    let pattern = directory.path("%r.json");
    for rank in ["0", "1", "2", "3"] {
        let limit = if rank == "2" { "256k" } else { "4m" };
        let variables =
            [("PINDOWN_REPORT", &*pattern), ("SLURM_PROCID", rank), ("PINDOWN_MAX_BYTES", limit)];
        finish(start(&mut job("loop", &variables)));
    }
    let files = [0, 1, 2, 3].map(|rank| directory.path(&format!("{rank}.json")));
    let arguments = [&["report"], &files.each_ref().map(String::as_str)[..]].concat();
    let sum: Value =
        serde_json::from_str(&pindown(&[&arguments[..], &["--json"]].concat())).unwrap();
    assert_eq!((&sum["processes"], &sum["misses_by_cause"]["first_use"]), (&json!(4), &json!(80)));
    assert_eq!(sum["hits"].as_u64().unwrap() + sum["misses"].as_u64().unwrap(), 800);
    assert_eq!(
        sum["odd"].as_array().unwrap().iter().map(|it| &it["rank"]).collect::<Vec<_>>(),
        [2]
    );
    assert!(pindown(&arguments).contains("rank 2, pid"));
}

#[test]
fn report_names_the_file_that_it_cannot_read() {
    let directory = Directory::new();
    let file = directory.path("report.json");
    let whole = r#"{"backend": "verbs", "hits": 3, "misses": 1, "later": []}"#;
    fs::write(&file, format!("\u{FEFF}{whole}\r\n{whole}")).unwrap();
    assert!(pindown(&["report", &file]).contains("6 hits"));
    for (text, cause) in
        [("", "empty"), (&whole[..20], "cut short"), ("]", "not whole JSON"), ("{}", "lacks")]
    {
        fs::write(&file, text).unwrap();
        let said = String::from_utf8(try_pindown(&["report", &file]).stderr).unwrap();
        assert!(said.contains(&file) && said.contains(cause), "{said}");
    }
    let other = directory.path("other.json");
    fs::write(&other, whole).unwrap();
    for text in ["", &whole[..20]] {
        fs::write(&file, text).unwrap();
        let output = try_pindown(&["report", "--json", &file, &other]);
        let sum: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((&sum["hits"], &sum["cut_files"]), (&json!(3), &json!([file])));
        assert!(
            output.status.success() && String::from_utf8(output.stderr).unwrap().contains(&file)
        );
    }
}

#[test]
fn a_report_of_1_1_is_read_whole() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/models/released/1.1/report.json");
    let then: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let now: Value = serde_json::from_str(&pindown(&["report", "--json", path])).unwrap();
    for (name, value) in then.as_object().unwrap() {
        let names_the_process = ["host", "pid", "rank", "command"].contains(&&**name);
        assert!(names_the_process || now[name] == *value, "{name}: {}", now[name]);
    }
}
