//! From libc's functions to working hooks.

use super::{arch, functions, patch, self_test};
use crate::hooks::{Canary, Hooks};

pub(in crate::hooks) fn install() -> Result<Hooks, String> {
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
    // SAFETY: `arch` found the sites in libc.
    unsafe { patch::divert(&sites) }
        .map_err(|cause| format!("libc's code cannot be patched: {cause}"))?;
    self_test::run()?;

    let starts = functions.iter().map(|function| function.code.start());
    // SAFETY: libc's code is readable, and stays mapped.
    let mut canaries: Vec<_> =
        starts.chain(sites.iter().map(|site| site.0)).map(|at| unsafe { Canary::at(at) }).collect();
    canaries.dedup_by_key(|canary| canary.address);
    Ok(Hooks { canaries, code: functions.iter().map(|function| function.code).collect() })
}
