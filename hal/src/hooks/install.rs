//! From libc's functions to working hooks.

use super::{arch, functions, patch, self_test};
use crate::hooks::{Canary, Hooks, INSTALLED};
use crate::process::HeldForks;

/// Sets `INSTALLED` if it succeeds.
pub(in crate::hooks) fn install() -> Result<(), String> {
    let functions = functions::locate()?;
    // Nothing is written until every function has been understood.
    if let Some(function) =
        functions.iter().find(|function| arch::starts_with_jump(&function.bytes()))
    {
        return Err(format!(
            "another library, such as UCX or Open MPI, has hooked {:?}",
            function.name
        ));
    }
    let mut sites = Vec::new();
    for function in &functions {
        let (name, code) = (function.name, function.bytes());

        let offsets = arch::sites(&code, function.code.start(), function.system_call);
        if offsets.is_empty() {
            return Err(format!(
                "{name:?} is hooked by another copy of pindown, or is of an unknown shape"
            ));
        }
        sites.extend(
            offsets
                .into_iter()
                .map(|offset| (function.code.start() + offset, function.system_call)),
        );
    }

    functions::stay_loaded();
    let watched: Vec<_> = functions
        .iter()
        .map(|function| function.code.start())
        .chain(sites.iter().map(|site| site.0))
        .collect();
    let mut canaries = Vec::with_capacity(watched.len());
    let code = functions.iter().map(|function| function.code).collect();

    // A child must inherit all of this or none. The forking thread may hold the allocator's lock
    // while it waits, so nothing is allocated or freed until forks go on.
    let forks = HeldForks::new();
    // SAFETY: `arch` found the sites in libc.
    let diverted = unsafe { patch::divert(&sites) };
    // SAFETY: libc's code is readable, and stays mapped. It is read before the test vouches for it.
    canaries.extend(watched.iter().map(|&address| unsafe { Canary::at(address) }));
    canaries.dedup_by_key(|canary| canary.address);
    let tested = diverted.map(|()| self_test::run());
    if matches!(tested, Ok(Ok(()))) {
        let _ = INSTALLED.set(Ok(Hooks { canaries, code }));
    }
    drop(forks);
    let tested = tested.map_err(|cause| {
        format!("libc's code cannot be patched, which takes mprotect and membarrier: {cause}")
    })?;
    tested.map_err(|name| format!("calls of {name} do not go through libc"))
}
