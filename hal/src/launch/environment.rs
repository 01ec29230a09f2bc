//! What the program that started this job says about it.

use std::env;

use crate::{Error, error};

/// The variables for the number of processes on this node and for this one's rank among them: Open
/// MPI's, MPICH's, torchrun's and Slurm's. Slurm is last, since the others may run inside it.
const LOCAL: [[&str; 2]; 5] = [
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
    ["LOCAL_WORLD_SIZE", "LOCAL_RANK"],
    ["SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"],
    ["SLURM_TASKS_PER_NODE", "SLURM_LOCALID"],
];

/// Whichever of these are set tell one job from another.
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

/// How many processes the job has on this node, and this one's rank among them if that is known.
pub fn local_processes() -> Result<Option<(usize, Option<usize>)>, Error> {
    let found = LOCAL.into_iter().find_map(|[name, rank]| Some((name, variable(name)?, rank)));
    let Some((name, text, rank)) = found else { return Ok(None) };
    let number = |name| variable(name).and_then(|text| text.parse().ok());
    let node = if name.starts_with("SLURM") { number("SLURM_NODEID").unwrap_or(0) } else { 0 };
    let count = count_on(&text, node).ok_or_else(|| {
        error!(InvalidInput, "{name} is {text:?}, which is no process count", "set local_processes")
    })?;
    Ok(Some((count, number(rank))))
}

/// Whether a launcher started this process and gave its job no id, as MPICH's does.
pub fn is_anonymous() -> bool {
    LOCAL.iter().any(|[name, _]| variable(name).is_some())
        && JOB.iter().all(|name| variable(name).is_none())
}

/// A name for the job, which is `default` without a launcher.
pub fn job() -> String {
    let parts: Vec<_> = JOB.into_iter().filter_map(variable).collect();
    let name = parts.join("-").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    match name.len() {
        0 => "default".into(),
        1..=64 => name,
        // Both ends, since what differs is a number at one of them.
        len => format!("{}{}", &name[..24], &name[len - 40..]),
    }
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
