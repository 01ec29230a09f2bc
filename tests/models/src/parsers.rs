//! The settings and hints parsers: they refuse what they cannot read, and read back what they show.

use std::sync::LazyLock;

use pindown::{Hints, Settings};

use crate::Script;

const WORDS: [&str; 26] = [
    "",
    " ",
    "0",
    "1",
    "-1",
    "1.5",
    ".",
    "0x",
    "1000",
    "18446744073709551615",
    "k",
    "MiB",
    "t",
    "ms",
    "min",
    "e9",
    "auto",
    "unlimited",
    "on",
    "hooks",
    "remote_read",
    "+",
    ",",
    "=",
    "é",
    "\0",
];

static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
    Settings::default().describe().iter().flat_map(|it| [&[it.name], it.aliases].concat()).collect()
});

fn values(settings: &Settings) -> Vec<String> {
    settings.describe().into_iter().map(|setting| setting.value).collect()
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let (mut script, mut settings, text) =
        (Script(bytes), Settings::default(), String::from_utf8_lossy(bytes));
    let _ = (
        text.parse::<Hints>(),
        settings.apply(&text),
        pindown_core::unstable::parse_shmem_size(&text),
    );
    for _ in 0..bytes.len().min(4) {
        let value: String = (0..script.below(4)).map(|_| script.one_of(&WORDS)).collect();
        let hint = script.one_of(&[
            "pool",
            "access",
            "alignment",
            "page_size",
            "transparent",
            "numa_node",
            "require",
        ]);
        let _ = format!("{hint}={value}").parse::<Hints>();

        let (name, before) = (script.one_of(&NAMES), settings.clone());
        if let Err(error) = settings.set(name, &value) {
            assert!(
                error.to_string().contains(name) && values(&settings) == values(&before),
                "{error}"
            );
        }
    }
    let mut copy = Settings::default();
    settings.describe().iter().for_each(|setting| copy.set(setting.name, &setting.value).unwrap());
    assert_eq!(values(&copy), values(&settings));
}
