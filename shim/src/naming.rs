//! GPUs and tenants as an operator types them.

use mps_shim_console::exit::Failure;
use mps_shim_mps::gpus;
use mps_shim_protocol::status::host::{Card, qualified};

/// A shorter beginning of an id could as well be a mistyped name.
const SHORTEST_ID: usize = 6;

/// An index, a UUID or its beginning, several of those with commas, or `all`.
pub fn chosen_gpus(cards: Vec<Card>, names: &str) -> Result<Vec<Card>, Failure> {
    if names.trim().eq_ignore_ascii_case("all") {
        return Ok(cards);
    }
    let aliases = names.split(',').map(|name| Ok(gpus::find(&cards, name)?.alias()));
    let aliases = aliases.collect::<Result<Vec<_>, Failure>>()?;
    Ok(cards.into_iter().filter(|card| aliases.contains(&card.alias())).collect())
}

/// What a tenant can be called by.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub name: &'a str,
    pub project: Option<&'a str>,
    /// Its own, and its Nomad allocation's.
    pub ids: [Option<&'a str>; 2],
}

/// The best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Exact,
    OtherCase,
    Id,
}

impl Names<'_> {
    /// A name without its project fits that service in every project.
    pub fn fit(self, typed: &str) -> Option<Fit> {
        let (typed, whole) = (typed.trim(), qualified(self.name, self.project));
        let (names, lower_case) = ([self.name, &whole], typed.to_lowercase());
        let begins = |id: &str| typed.len() >= SHORTEST_ID && id.starts_with(&lower_case);
        if names.contains(&typed) {
            Some(Fit::Exact)
        } else if names.iter().any(|name| name.to_lowercase() == lower_case) {
            Some(Fit::OtherCase)
        } else {
            self.ids.into_iter().flatten().any(begins).then_some(Fit::Id)
        }
    }
}

/// Keeps the items that fit as well as any does.
pub fn keep_best_fits<T>(items: &mut Vec<T>, typed: &str, names: impl Fn(&T) -> Names) {
    let best = items.iter().filter_map(|item| names(item).fit(typed)).min();
    items.retain(|item| best.is_some() && names(item).fit(typed) == best);
}
