//! GPUs as people name them.

use std::collections::BTreeSet;

use mps_shim_console::exit::{Exit, Failure};

use super::card::{Card, is_orin};

/// The one GPU that an index, an alias like `0:1`, a UUID or the beginning of a UUID names.
pub fn find<'a>(cards: &'a [Card], name: &str) -> Result<&'a Card, Failure> {
    let wanted = name.trim().to_ascii_lowercase();
    let is_named = |card: &&Card| {
        let uuid = card.uuid.0.to_ascii_lowercase();
        match wanted.parse::<u32>() {
            Ok(index) => card.index == index,
            Err(_) if wanted.contains(':') => card.alias() == wanted,
            Err(_) if is_orin(&card.uuid) => {
                !wanted.is_empty() && uuid.starts_with(wanted.trim_start_matches("gpu-"))
            }
            Err(_) if wanted.starts_with("gpu-") || wanted.starts_with("mig-") => {
                uuid.starts_with(&wanted)
            }
            Err(_) => uuid.split_once('-').is_some_and(|(_, digits)| digits == wanted),
        }
    };
    let problem = match cards.iter().filter(is_named).collect::<Vec<_>>()[..] {
        [card] => return Ok(card),
        [] => "no GPU",
        _ => "more than one GPU",
    };
    let known: Vec<_> =
        cards.iter().map(|card| format!("{} ({})", card.alias(), card.uuid)).collect();
    let message = format!("{name:?} names {problem}; give one of {}", known.join(", "));
    Err(Failure::new(Exit::WrongSettings, message))
}

/// The GPUs of each daemon. A value holds groups such as `0,1`, with spaces between them.
pub fn groups(cards: &[Card], values: &[String]) -> Result<Vec<Vec<Card>>, Failure> {
    let text = values.join(" ").split(',').map(str::trim).collect::<Vec<_>>().join(",");
    if text.is_empty() || text.eq_ignore_ascii_case("all") {
        return Ok(cards.iter().map(|card| vec![card.clone()]).collect());
    }
    let mut taken = BTreeSet::new();
    let mut groups = Vec::new();
    for names in text.split_whitespace() {
        let instances = cards.iter().filter(|it| it.mig.is_some() && names.parse() == Ok(it.index));
        if instances.clone().next().is_some() {
            groups.extend(instances.map(|card| vec![card.clone()]));
        } else {
            let group = names.split(',').map(|name| find(cards, name).cloned());
            groups.push(group.collect::<Result<_, _>>()?);
        }
    }
    for (card, group) in groups.iter().flat_map(|group| group.iter().map(move |it| (it, group))) {
        let problem = if !taken.insert(&card.uuid.0) {
            "twice; a GPU can have only one daemon"
        } else if card.mig.is_some() && group.len() > 1 {
            "in a group; a MIG instance needs a daemon of its own, so put spaces between them"
        } else {
            continue;
        };
        let message = format!("--gpu names GPU {} {problem}", card.alias());
        return Err(Failure::new(Exit::WrongSettings, message));
    }
    Ok(groups)
}
