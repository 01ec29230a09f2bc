//! The interval tree against a list.

use pindown_core::Span;
use pindown_core::tree::{Error, IntervalTree, Node};

use crate::Script;

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let mut script = Script(bytes);
    let capacity = script.one_of(&[1, 3, 16, 120]);
    let base = script.one_of(&[0, 1 << 20, usize::MAX - 512]);
    let longest = script.one_of(&[2, 16, 256]);
    let mut tree = IntervalTree::new(vec![Node::VACANT; capacity]);
    let mut list: Vec<Option<Span>> = vec![None; capacity];

    while !script.is_over() {
        let id = script.below(capacity + 1);
        let span = Span::new(base + script.below(256), 1 + script.below(longest)).unwrap();
        if script.below(3) == 0 {
            assert_eq!(tree.remove(id as u32), list.get_mut(id).and_then(Option::take));
        } else {
            let expected = match list.get_mut(id) {
                None => Err(Error::OutOfRange(id as u32)),
                Some(Some(_)) => Err(Error::Occupied(id as u32)),
                Some(vacant) => {
                    *vacant = Some(span);
                    Ok(())
                }
            };
            assert_eq!(tree.insert(id as u32, span), expected);
        }
        assert_eq!(tree.audit(), Ok(list.iter().flatten().count()));
        assert_finds(tree.overlapping(span), &list, |entry| entry.overlaps(span));
        assert_finds(tree.covering(span), &list, |entry| entry.covers(span));
    }
}

fn assert_finds(
    found: impl Iterator<Item = (u32, Span)>,
    list: &[Option<Span>],
    matches: impl Fn(Span) -> bool,
) {
    let mut found: Vec<_> = found.collect();
    assert!(found.is_sorted_by_key(|(_, span)| span.start()));
    found.sort_by_key(|&(id, _)| id);
    let entries = (0..).zip(list).filter_map(|(id, span)| Some((id, (*span)?)));
    assert_eq!(found, entries.filter(|&(_, span)| matches(span)).collect::<Vec<_>>());
}
