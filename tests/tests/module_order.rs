//! Each crate's modules use one another only in the order that docs/architecture.md gives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree};

/// A path from a crate's root, such as `["monitor", "hooks"]`.
type ModulePath = Vec<String>;

/// The row of each module in its directory's table, from the top.
type Order = BTreeMap<String, usize>;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The tables under "The order of modules", by the directory that each heading names.
fn written_orders() -> BTreeMap<String, Order> {
    let page = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let chapter = page.split("\n## ").find(|it| it.starts_with("The order of modules")).unwrap();
    let quoted = |text: &str| -> Vec<String> {
        text.split('`').skip(1).step_by(2).map(str::to_owned).collect()
    };
    let table = |section: &str| {
        let rows = section.lines().filter_map(|line| line.split('|').nth(1)).enumerate();
        let names = rows.flat_map(|(row, cell)| quoted(cell).into_iter().map(move |it| (it, row)));
        (quoted(section).swap_remove(0), names.collect())
    };
    chapter.split("\n### ").skip(1).map(table).collect()
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

/// A file's items, without its tests.
fn items(file: &Path) -> Vec<Item> {
    let is_test = |item: &Item| {
        matches!(item, Item::Mod(it) if it.attrs.iter().any(|attribute| {
            let text = attribute.meta.to_token_stream().to_string().replace(' ', "");
            text == "cfg(test)" || text.starts_with("cfg(all(test,")
        }))
    };
    let mut items = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items;
    items.retain(|item| !is_test(item));
    items
}

/// Where each name that a crate's root imports really lives.
fn reexports(tree: &UseTree, mut path: ModulePath, found: &mut BTreeMap<String, ModulePath>) {
    match tree {
        UseTree::Path(it) => {
            path.push(it.ident.to_string());
            reexports(&it.tree, path, found);
        }
        UseTree::Group(it) => it.items.iter().for_each(|it| reexports(it, path.clone(), found)),
        UseTree::Name(syn::UseName { ident: name })
        | UseTree::Rename(syn::UseRename { rename: name, .. }) => {
            path.push(name.to_string());
            found.insert(name.to_string(), path);
        }
        UseTree::Glob(_) => panic!("a glob hides what {path:?} exports"),
    }
}

/// Follows the path at the front of `tokens` from `path`, into each branch of a `use`.
fn follow(tokens: &[TokenTree], mut path: ModulePath, found: &mut BTreeSet<ModulePath>) {
    match tokens {
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let inside: Vec<_> = group.stream().into_iter().collect();
            for branch in inside.split(|token| token.to_string() == ",") {
                follow(branch, path.clone(), found);
            }
        }
        [TokenTree::Ident(name), rest @ ..] => {
            match &*name.to_string() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                name => path.push(name.to_owned()),
            }
            match rest {
                [a, b, rest @ ..] if format!("{a}{b}") == "::" => follow(rest, path, found),
                _ => drop(found.insert(path)),
            }
        }
        _ => {}
    }
}

/// Every path that starts with `crate` or `super`, in macros too.
fn references(stream: TokenStream, module: &ModulePath, found: &mut BTreeSet<ModulePath>) {
    let tokens: Vec<_> = stream.into_iter().collect();
    for (index, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => references(group.stream(), module, found),
            // The second `super` of a pair starts nothing.
            TokenTree::Ident(name)
                if (name == "crate" || name == "super")
                    && (index < 3 || tokens[index - 3].to_string() != "super") =>
            {
                follow(&tokens[index..], module.clone(), found);
            }
            _ => {}
        }
    }
}

/// The uses among the modules of `directory` that go against `order`, and how many there are in all.
fn violations(directory: &str, order: &Order) -> (Vec<String>, usize) {
    let (name, inner) = directory.split_once("/src").unwrap();
    let root = repository().join(name).join("src");
    let parent: ModulePath = inner.split('/').skip(1).map(str::to_owned).collect();
    let mut origins = BTreeMap::new();
    for item in items(&root.join("lib.rs")) {
        if let Item::Use(it) = item {
            reexports(&it.tree, Vec::new(), &mut origins);
        }
    }

    let (mut wrong, mut uses, mut seen) = (Vec::new(), 0, BTreeSet::new());
    for file in sources(&repository().join(directory)) {
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        let names = relative.iter().map(|it| it.to_str().unwrap().to_owned());
        let module: ModulePath = names.filter(|it| it != "mod" && it != "lib").collect();
        // `attempts` holds only doctests.
        let Some(user) = module.get(parent.len()).filter(|it| *it != "attempts") else { continue };
        let Some(row) = order.get(user) else {
            wrong.push(format!("{directory}/{user} is not in its table"));
            continue;
        };
        seen.insert(user.clone());

        let mut paths = BTreeSet::new();
        items(&file).iter().for_each(|it| references(it.to_token_stream(), &module, &mut paths));
        for path in paths.iter().filter(|path| !path.is_empty()) {
            let origin = origins.get(&path[0]).unwrap_or(path);
            let used = origin.strip_prefix(&*parent).and_then(<[_]>::first);
            if let Some(used) = used.filter(|&it| it != user && order.contains_key(it)) {
                uses += 1;
                if order[used] <= *row {
                    wrong.push(format!("{} uses {}", file.display(), origin.join("::")));
                }
            }
        }
    }
    let absent = order.keys().filter(|&it| !seen.contains(it));
    wrong.extend(absent.map(|it| format!("{directory}/{it} does not exist")));
    (wrong, uses)
}

#[test]
fn a_module_uses_only_those_below_it() {
    let orders = written_orders();
    assert!(["core/src", "hal/src", "shell/src"].iter().all(|&it| orders.contains_key(it)));
    for (directory, order) in &orders {
        let (wrong, uses) = violations(directory, order);
        assert!(wrong.is_empty() && uses > 0, "of {uses} uses:\n{}", wrong.join("\n"));
    }
}

#[test]
fn the_reverse_of_each_order_is_refused() {
    for (directory, order) in written_orders() {
        let reverse = order.into_iter().map(|(name, row)| (name, usize::MAX - row)).collect();
        let (wrong, uses) = violations(&directory, &reverse);
        assert_eq!(wrong.len(), uses, "{directory}");
    }
}
