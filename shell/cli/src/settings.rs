//! `pindown settings`: each value and its origin, and the reference page.

use std::io::{self, Write};

use pindown::{Origin, Setting, Settings};
use serde_json::json;

use crate::table;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print one JSON object instead of the table.
    #[arg(long)]
    json: bool,
    /// Print the reference table, with each setting's help, as Markdown.
    #[arg(long, conflicts_with = "json")]
    reference: bool,
}

fn as_json(setting: &Setting) -> serde_json::Value {
    let (origin, source) = match &setting.origin {
        Origin::Default => ("default", None),
        Origin::File(path) => ("file", Some(path.to_string_lossy())),
        Origin::Variable(name) => ("variable", Some(name.into())),
        _ => ("code", None),
    };
    json!({
        "name": setting.name,
        "value": setting.value,
        "origin": origin,
        "source": source,
        "default": setting.default,
        "accepts": setting.accepts,
        "help": setting.help,
        "aliases": setting.aliases,
        "deprecated_aliases": setting.deprecated_aliases,
    })
}

pub(crate) fn run(options: &Options, settings: &Settings) -> anyhow::Result<()> {
    let (all, out) = (settings.describe(), &mut io::stdout().lock());
    if options.json {
        writeln!(
            out,
            "{}",
            json!({ "settings": all.iter().map(as_json).collect::<Vec<_>>(), "warnings": settings.warnings() })
        )?;
    } else if options.reference {
        writeln!(
            out,
            "| Name | Default | Takes | Meaning | Aliases |\n| --- | --- | --- | --- | --- |"
        )?;
        for Setting { name, default, accepts, help, aliases, deprecated_aliases, .. } in all {
            let deprecated = deprecated_aliases.iter().map(|name| format!("`{name}` (deprecated)"));
            let aliases: Vec<_> =
                aliases.iter().map(|name| format!("`{name}`")).chain(deprecated).collect();
            writeln!(
                out,
                "| `{name}` | `{default}` | {accepts} | {help} | {} |",
                aliases.join(", ")
            )?;
        }
    } else {
        let origin = |it: &Setting| {
            if it.origin == Origin::Code { "--set".into() } else { it.origin.to_string() }
        };
        let rows = all
            .iter()
            .map(|it| vec![it.name.into(), it.value.escape_debug().to_string(), origin(it)]);
        let heading = ["name", "value", "from"].map(String::from).to_vec();
        table::write(out, 3, &[heading].into_iter().chain(rows).collect::<Vec<_>>())?;
    }
    Ok(())
}
