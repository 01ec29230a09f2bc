//! Reading settings from a file, the environment and text.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use pindown_core::unstable::parse_shmem_size;
use pindown_hal::{Error, ErrorKind, error, with_ample_stack};
use toml::de::{DeTable, DeValue};

use super::{Assignment, Settings, find};

const PREFIX: &str = "PINDOWN_";
const CONFIG: &str = "PINDOWN_CONFIG";
const LARGEST_FILE: u64 = 1 << 20;

/// Where a setting's value came from. Later ones win.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// This file.
    File(PathBuf),
    /// The environment variable with this name.
    Variable(String),
    /// The program.
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path) => write!(f, "file {path:?}"),
            Self::Variable(name) => write!(f, "variable {}", name.escape_debug()),
            Self::Code => f.write_str("code"),
        }
    }
}

pub(super) fn pairs(text: &str) -> Vec<Assignment> {
    let mut pairs: Vec<Assignment> = Vec::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        match (part.split_once('='), pairs.last_mut()) {
            (Some((name, value)), _) => pairs.push((name.into(), value.into(), Origin::Code)),
            (None, Some((_, value, _))) => *value = format!("{value},{part}"),
            (None, None) => pairs.push((part.into(), String::new(), Origin::Code)),
        }
    }
    pairs
}

fn file(path: &Path) -> Result<Vec<Assignment>, Error> {
    let (mut bytes, origin) = (Vec::new(), Origin::File(path.into()));
    File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)).map_err(
        |cause| {
            let kind = cause.raw_os_error().map_or(ErrorKind::InvalidInput, ErrorKind::System);
            Error::new(kind, format_args!("cannot read the settings {origin}: {cause}"))
                .with_remedy("check the path")
                .with_source(cause)
        },
    )?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(error!(InvalidInput, "the settings {origin} is over 1 MiB", "check the path"));
    }
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    if is_garbled {
        return Err(error!(InvalidInput, "the settings {origin} is not UTF-8", "save it as that"));
    }
    assignments(&text.replace("\r\n", "\n").replace('\r', "\n"), &origin)
}

/// Reads TOML in which a value need not have quotes.
fn assignments(text: &str, origin: &Origin) -> Result<Vec<Assignment>, Error> {
    let ((table, errors), mut assignments) = (DeTable::parse_recoverable(text), Vec::new());
    let mut faults: BTreeMap<_, _> =
        errors.iter().map(|it| (it.span().map_or(0, |span| span.start), it.message())).collect();
    for (name, value) in table.into_inner() {
        let start = value.span().start;
        let rest = text[start..].lines().next().unwrap_or_default();
        let is_bare = !rest.starts_with(['"', '\'', '[', '{']) && !value.get_ref().is_table();
        let excused = faults.extract_if(start..=start + rest.len(), |_, _| is_bare).count();
        let value = match value.into_inner() {
            _ if excused != 0 => rest.split('#').next().unwrap_or_default().into(),
            DeValue::String(text) => text.into(),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or(number.to_string(), |it| it.to_string()),
            DeValue::Float(number) => {
                number.as_str().parse::<f64>().map_or(number.to_string(), |it| it.to_string())
            }
            DeValue::Boolean(flag) => flag.to_string(),
            DeValue::Datetime(date) => date.to_string(),
            other => {
                return Err(error!(
                    InvalidInput,
                    ("{:?} (in {origin}) cannot be a {}", name.get_ref(), other.type_str()),
                    "write name = value, with no section"
                ));
            }
        };
        assignments.push((name.into_inner().into(), value, origin.clone()));
    }
    let Some((&place, fault)) = faults.first_key_value() else { return Ok(assignments) };
    let line = text.bytes().take(place).filter(|&byte| byte == b'\n').count();
    let shown: String = text.lines().nth(line).unwrap_or_default().chars().take(80).collect();
    Err(error!(
        InvalidInput,
        ("line {} of {origin}, {shown:?}, is no setting: {}", line + 1, fault.trim()),
        "write name = value, each name once"
    ))
}

impl Settings {
    /// The defaults, under the file that `PINDOWN_CONFIG` names, under `PINDOWN_*` variables.
    pub fn load() -> Result<Self, Error> {
        let file = env::var_os(CONFIG).filter(|path| !path.is_empty());
        Self::load_from(file.as_deref().map(Path::new), true)
    }

    /// The defaults, under `file` if there is one, and with `reads_environment` under the variables.
    ///
    /// It is for a program that has its own option in the place of `PINDOWN_CONFIG`.
    pub fn load_from(file: Option<&Path>, reads_environment: bool) -> Result<Self, Error> {
        let mut settings = Self::default();
        file.map_or(Ok(()), |path| settings.read_file(path))?;
        if reads_environment {
            settings.read_environment()?;
        }
        Ok(settings)
    }

    /// Applies a file of `name = value` lines, of at most 1 MiB, or nothing if something in it is wrong.
    pub fn read_file(&mut self, path: &Path) -> Result<(), Error> {
        self.assign(with_ample_stack(|| file(path))?)
    }

    /// Applies the `PINDOWN_*` variables and OpenSHMEM's size, or nothing if a value is wrong. An
    /// empty variable counts as unset. An unknown one is only a warning, since module systems set
    /// variables such as `PINDOWN_ROOT`.
    pub fn read_environment(&mut self) -> Result<(), Error> {
        let mut variables: Vec<_> = env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .collect();
        variables
            .retain(|(name, value)| name != CONFIG && !value.to_string_lossy().trim().is_empty());
        variables.sort();
        let mut assignments = Vec::new();
        let is_set = |wanted: &str| variables.iter().find(|(name, _)| name == wanted);
        let names = ["SHMEM_SYMMETRIC_SIZE", "SHMEM_SYMMETRIC_HEAP_SIZE", "SMA_SYMMETRIC_SIZE"];
        if let Some((name, value)) = names.into_iter().find_map(is_set)
            && is_set("PINDOWN_SYMMETRIC_SIZE").is_none()
        {
            let text = value.to_string_lossy();
            let bytes = parse_shmem_size(&text).map_or(text.into(), |bytes| bytes.to_string());
            assignments.push(("symmetric_size".into(), bytes, Origin::Variable(name.clone())));
        }
        for (variable, value) in variables {
            let Some(name) = variable.strip_prefix(PREFIX) else { continue };
            let origin = Origin::Variable(variable.clone());
            match (find(name, &origin), value.into_string()) {
                (Err(unknown), _) => self.warn(unknown.to_string()),
                (_, Ok(value)) => assignments.push((name.into(), value, origin)),
                (_, Err(_)) => {
                    return Err(error!(InvalidInput, "the {origin} is not UTF-8", "change it"));
                }
            }
        }
        self.assign(assignments)
    }
}
