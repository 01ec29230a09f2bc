//! Who a process is and which job it belongs to, under imitations of each launcher's environment.

use std::env;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use pindown::{Exchange, NodeExchange, Settings};
use pindown_hal::launcher;
use pindown_tests::{Child, in_child, isolated, own_job, shared_counter};

/// Replaces the environment by `NAME=value` words.
fn launch(variables: &str) {
    // SAFETY: each test is alone in its process, whose other thread only waits.
    unsafe {
        env::vars_os().for_each(|(name, _)| env::remove_var(name));
        let pairs = variables.split_whitespace().map(|it| it.split_once('=').unwrap());
        pairs.for_each(|(name, value)| env::set_var(name, value));
    }
}

const BATCH: &str = "SLURM_JOB_ID=7 SLURM_TASKS_PER_NODE=4 SLURM_LOCALID=0";

#[test]
fn each_launcher_gives_the_rank_and_the_size() {
    isolated(|| {
        let flux = "FLUX_JOB_ID=f1 FLUX_JOB_SIZE=3 FLUX_TASK_LOCAL_ID=2 FLUX_JOB_NNODES";
        for (variables, place) in [
            (String::new(), None),
            (BATCH.into(), None),
            (format!("{BATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_TASKS_PER_NODE=4"), None),
            (format!("{BATCH} SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2"), Some((0, 2))),
            (format!("{BATCH} MPI_LOCALNRANKS=3 MPI_LOCALRANKID=1"), Some((1, 3))),
            ("PALS_APID=a PALS_LOCAL_SIZE=4 PALS_LOCAL_RANKID=3".into(), Some((3, 4))),
            (format!("{flux}=1"), Some((2, 3))),
        ] {
            launch(&variables);
            assert_eq!(launcher::local_place(None).unwrap(), place, "{variables}");
        }
        launch(&format!("{flux}=2"));
        assert!(launcher::local_place(None).unwrap_err().to_string().contains("local_processes"));
        assert_eq!(launcher::local_place(Some(3)).unwrap(), Some((2, 3)));
        launch("PMI_RANK=1");
        let error = NodeExchange::from_launcher(&own_job(0)).unwrap_err();
        assert!(error.to_string().contains("PMI_RANK"), "{error}");
    });
}

#[test]
fn a_batch_script_waits_for_no_peers() {
    isolated(|| {
        launch(BATCH);
        assert_eq!(NodeExchange::from_launcher(&own_job(0)).unwrap().size(), 1);
    });
}

#[test]
fn two_jobs_of_one_user_have_two_names_or_an_error() {
    isolated(|| {
        for template in [
            "PALS_LOCAL_SIZE=2 PALS_APID=0cb1-#",
            "FLUX_JOB_SIZE=2 FLUX_URI=local:///a FLUX_JOB_ID=f#",
            "FLUX_JOB_SIZE=2 FLUX_URI=local:///# FLUX_JOB_ID=f1",
            "SLURM_JOB_ID=7 MPI_LOCALNRANKS=2 PMI_PORT=node:400#",
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0 MPI_LOCALNRANKS=2 PMI_PORT=node:400#",
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0 FLUX_JOB_SIZE=2 FLUX_JOB_ID=f#",
            "SLURM_JOB_ID=7 SLURM_STEP_ID=# SLURM_STEP_TASKS_PER_NODE=2 PMI_RANK=0",
            "PALS_APID=# LOCAL_WORLD_SIZE=2 MASTER_PORT=29500",
        ] {
            let [first, again, second] = ["1", "1", "2"].map(|number| {
                launch(&template.replace('#', number));
                launcher::job().unwrap()
            });
            assert!(first == again && first != second, "{template}");
        }
        launch("MPI_LOCALNRANKS=2");
        let error = pindown::SharedPool::open("pool", &Settings::default()).unwrap_err();
        assert!(error.to_string().contains("set job"), "{error}");
    });
}

#[test]
fn under_mpich_the_ranks_of_one_proxy_are_one_job() {
    isolated(|| {
        let names = [(); 4].map(|()| shared_counter());
        let proxy = |ranks: &[&std::sync::atomic::AtomicU64]| {
            for name in ranks {
                let socket = UnixStream::pair().unwrap().0.into_raw_fd();
                assert!(in_child(|| {
                    launch(&format!("MPI_LOCALNRANKS=2 PMI_FD={socket}"));
                    let digits = launcher::job().unwrap().replace('-', "");
                    name.store(digits.parse().unwrap(), SeqCst);
                }));
            }
        };
        let jobs: Vec<_> = names.chunks(2).map(|ranks| Child::fork(|| proxy(ranks))).collect();
        assert!(jobs.into_iter().all(Child::succeeds));
        let [a, b, c, d] = names.map(|name| name.load(SeqCst));
        assert!(a == b && c == d && a != c);
    });
}
