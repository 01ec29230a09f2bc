//! What the program that started this job says about it.

use std::env;

use super::proxy;
use crate::{Error, error};

const TORCHRUN: &str = "LOCAL_WORLD_SIZE";
const HYDRA: &str = "MPI_LOCALNRANKS";
const FLUX: &str = "FLUX_JOB_SIZE";
/// It describes the whole allocation, and a batch script has it too.
const SLURM_ALLOCATION: &str = "SLURM_TASKS_PER_NODE";

/// The variables for the number of processes on this node and for this one's rank among them: Open
/// MPI's, MPICH's, torchrun's, PALS's, Flux's and Slurm's. Each may run inside those after it.
const LOCAL: [[&str; 2]; 7] = [
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    [HYDRA, "MPI_LOCALRANKID"],
    [TORCHRUN, "LOCAL_RANK"],
    ["PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"],
    [FLUX, "FLUX_TASK_LOCAL_ID"],
    ["SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"],
    [SLURM_ALLOCATION, "SLURM_LOCALID"],
];

/// These show that some launcher has started this process as one of several.
const RANKS: [&str; 6] = [
    "PMI_RANK",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PALS_RANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
];

/// Whichever of these are set start the job's name.
const JOB: [&str; 5] =
    ["SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID", "MASTER_PORT"];

fn variable(name: &str) -> Option<String> {
    env::var_os(name)
        .map(|text| text.to_string_lossy().trim().to_owned())
        .filter(|text| !text.is_empty())
}

/// Reads a number, or node `node`'s entry in a list such as `4(x2),3`.
fn count_on(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (count, repeats) =
            entry.strip_suffix(')').map_or(Some((entry, "1")), |it| it.split_once("(x"))?;
        match node.checked_sub(repeats.parse().ok()?) {
            Some(later) => node = later,
            None => return count.parse().ok().filter(|&count| count != 0),
        }
    }
    None
}

fn number(name: &str) -> Option<usize> {
    variable(name)?.parse().ok()
}

/// Whether `srun` has started this process. A batch script and `salloc`'s shell have no step, or
/// one with a reserved number.
fn is_in_slurm_step() -> bool {
    number("SLURM_STEP_ID").is_some_and(|step| step < 0xFFFF_FFF0)
}

/// The innermost launcher's entry in `LOCAL`.
fn innermost() -> Option<[&'static str; 2]> {
    LOCAL.into_iter().find(|[name, _]| variable(name).is_some())
}

/// The launcher's entry, unless that only describes an allocation.
fn starter() -> Option<[&'static str; 2]> {
    innermost().filter(|&[name, _]| match variable("SLURM_STEP_ID") {
        Some(_) => !name.starts_with("SLURM") || is_in_slurm_step(),
        None => name != SLURM_ALLOCATION,
    })
}

/// How many processes the job has on this node. Flux tells only the average, which is rounded up.
pub fn local_processes() -> Result<Option<usize>, Error> {
    let Some([name, _]) = innermost() else { return Ok(None) };
    let text = variable(name).unwrap_or_default();
    let node = if name.starts_with("SLURM") { number("SLURM_NODEID").unwrap_or(0) } else { 0 };
    let count = count_on(&text, node).ok_or_else(|| {
        error!(InvalidInput, "{name} is {text:?}, which is no process count", "set local_processes")
    })?;
    let nodes = number("FLUX_JOB_NNODES").filter(|_| name == FLUX);
    Ok(Some(count.div_ceil(nodes.unwrap_or(1).max(1))))
}

/// This process's rank in all of its job, if a launcher has given it one.
pub fn rank() -> Option<u64> {
    // Each may run inside those after it. Other programs use the name `RANK` too.
    let torchrun = variable(TORCHRUN).or(variable("WORLD_SIZE")).map(|_| "RANK");
    let others = [
        "OMPI_COMM_WORLD_RANK",
        "PMIX_RANK",
        "PMI_RANK",
        "PALS_RANKID",
        "FLUX_TASK_RANK",
        "SLURM_PROCID",
    ];
    torchrun.into_iter().chain(others).find_map(|name| variable(name)?.parse().ok())
}

/// This process's rank among the job's on this node, and their number. `None` if it is alone.
///
/// `stated` is that number, for a launcher that does not give it.
pub fn local_place(stated: Option<usize>) -> Result<Option<(usize, usize)>, Error> {
    let unknown =
        |what| error!(InvalidInput, "the launcher gives no {what}", "pass the rank and the size");
    let Some([name, rank]) = starter() else {
        return match RANKS.into_iter().find(|name| variable(name).is_some()) {
            Some(name) => Err(unknown(format!("local rank and size, though it has set {name}"))),
            None => Ok(None),
        };
    };
    let nodes = number("FLUX_JOB_NNODES");
    let size = match name {
        FLUX if nodes != Some(1) && nodes != number(FLUX) => stated.ok_or_else(|| {
            error!(
                InvalidInput,
                "Flux does not say how many of the job's tasks are on this node",
                "set local_processes, or pass the rank and the size"
            )
        })?,
        _ => local_processes()?.unwrap_or(1),
    };
    match number(rank) {
        None if size == 1 => Ok(None),
        None => Err(unknown("local rank".into())),
        Some(rank) => Ok(Some((rank, size))),
    }
}

/// What tells this job from the user's others, where the variables of `JOB` do not.
fn further_id() -> Result<Option<String>, Error> {
    let launcher = starter().map(|[name, _]| name);
    if variable("PMIX_NAMESPACE").is_some() {
        return Ok(None);
    }
    let is_torch = launcher.is_none_or(|name| name == TORCHRUN)
        && variable("TORCHELASTIC_RUN_ID").or(variable("MASTER_PORT")).is_some();
    // A job's id is unique only within its instance of Flux.
    let flux = || {
        let instance = variable("FLUX_URI").unwrap_or_default().into_bytes();
        let hash =
            instance.into_iter().fold(0_u32, |it, byte| it.wrapping_mul(33) ^ u32::from(byte));
        Some(format!("{}-{hash:x}", variable("FLUX_JOB_ID")?))
    };
    let proxy = || variable("PMI_PORT").or_else(|| proxy::identity(number("PMI_FD")?));
    let id = match launcher {
        Some(HYDRA) => proxy(),
        Some(name) if name.starts_with("SLURM") => None,
        _ if is_torch || is_in_slurm_step() => variable("PALS_APID").or_else(flux),
        _ => variable("PALS_APID").or_else(flux).or_else(proxy),
    };
    let rank = || RANKS.into_iter().find(|name| variable(name).is_some());
    match launcher.filter(|name| !name.starts_with("SLURM")).or_else(rank) {
        Some(name) if id.is_none() && !is_torch && !is_in_slurm_step() => Err(error!(
            InvalidInput,
            "the launcher has set {name}, but nothing that tells this job from your others",
            "set job to the same text in all of its processes"
        )),
        _ => Ok(id),
    }
}

/// A name for the job, which is `default` without a launcher.
pub fn job() -> Result<String, Error> {
    let parts: Vec<_> = JOB.into_iter().filter_map(variable).chain(further_id()?).collect();
    let name = parts.join("-").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    Ok(match name.len() {
        0 => "default".into(),
        1..=64 => name,
        // Both ends, since what differs is a number at one of them.
        len => format!("{}{}", &name[..24], &name[len - 40..]),
    })
}

#[cfg(test)]
mod tests {
    use super::count_on;

    #[test]
    fn slurms_list_gives_each_node_its_count() {
        let counts = [0, 1, 2, 3].map(|node| count_on("4(x2),3", node));
        assert_eq!(counts, [Some(4), Some(4), Some(3), None]);
        assert_eq!(
            ["7", "0", "x", "2(x", "-1"].map(|it| count_on(it, 0)),
            [Some(7), None, None, None, None]
        );
    }
}
