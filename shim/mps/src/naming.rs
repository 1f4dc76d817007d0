//! GPUs as people name them.

use std::collections::BTreeSet;

use mps_shim_console::exit::{Exit, Failure};
use mps_shim_protocol::status::host;

use super::card::{Card, is_uuid};
use super::gpus::{Inventory, LostCard};

/// A GPU or a MIG instance that [`find`] can look for.
pub trait Named {
    /// `0`, or `0:1` for a MIG instance.
    fn alias(&self) -> String;
    fn uuid(&self) -> &str;
}

impl Named for Card {
    fn alias(&self) -> String {
        self.alias()
    }

    fn uuid(&self) -> &str {
        &self.uuid.0
    }
}

impl Named for host::Card {
    fn alias(&self) -> String {
        self.alias()
    }

    fn uuid(&self) -> &str {
        &self.uuid
    }
}

/// The one GPU that an index, an alias like `0:1`, a UUID or the beginning of a UUID names.
pub fn find<'a, T: Named>(cards: &'a [T], name: &str) -> Result<&'a T, Failure> {
    let problem = match cards.iter().filter(|&card| is_named(card, name)).collect::<Vec<_>>()[..] {
        [card] => return Ok(card),
        [] => "no GPU",
        _ => "more than one GPU",
    };
    let known: Vec<_> =
        cards.iter().map(|card| format!("{} ({})", card.alias(), card.uuid())).collect();
    let message = format!("{name:?} names {problem}; give one of {}", known.join(", "));
    Err(Failure::new(Exit::WrongSettings, message))
}

fn is_named(card: &impl Named, name: &str) -> bool {
    let (wanted, uuid) = (name.trim().to_ascii_lowercase(), card.uuid().to_ascii_lowercase());
    match wanted.parse::<u32>() {
        Ok(index) => index_in(&card.alias()) == Some(index),
        Err(_) if wanted.contains(':') => card.alias() == wanted,
        // An Orin's UUID has no prefix.
        Err(_) if !has_prefix(&uuid) => {
            !wanted.is_empty() && uuid.starts_with(wanted.trim_start_matches("gpu-"))
        }
        Err(_) if has_prefix(&wanted) => uuid.starts_with(&wanted),
        Err(_) => uuid.split_once('-').is_some_and(|(_, digits)| digits == wanted),
    }
}

fn has_prefix(lower_case: &str) -> bool {
    lower_case.starts_with("gpu-") || lower_case.starts_with("mig-")
}

fn index_in(alias: &str) -> Option<u32> {
    alias.split(':').next()?.parse().ok()
}

/// The groups of GPUs that can be served now, and the lost cards that the values ask for.
///
/// A value holds groups such as `0,1`, with spaces between them. A group with a lost member is
/// left out.
pub fn groups(
    inventory: &Inventory,
    values: &[String],
) -> Result<(Vec<Vec<Card>>, Vec<LostCard>), Failure> {
    let Inventory { cards, lost } = inventory;
    let text = values.join(" ").split(',').map(str::trim).collect::<Vec<_>>().join(",");
    if text.is_empty() || text.eq_ignore_ascii_case("all") {
        return Ok((cards.iter().map(|card| vec![card.clone()]).collect(), lost.clone()));
    }
    let mut taken = BTreeSet::new();
    let mut groups = Vec::new();
    for names in text.split_whitespace() {
        let instances = cards.iter().filter(|it| it.mig.is_some() && names.parse() == Ok(it.index));
        if instances.clone().next().is_some() {
            for instance in instances {
                take(&mut taken, instance, 1)?;
                groups.push(vec![instance.clone()]);
            }
            continue;
        }
        let size = names.split(',').count();
        let is_lost = |name: &&str| lost.iter().any(|lost| may_name(name, lost, cards));
        let mut group = Vec::new();
        for name in names.split(',').filter(|name| !is_lost(name)) {
            let card = find(cards, name)?;
            take(&mut taken, card, size)?;
            group.push(card.clone());
        }
        groups.extend((group.len() == size).then_some(group));
    }
    let is_wanted = |lost: &&LostCard| {
        text.split_whitespace().flat_map(|it| it.split(',')).any(|name| may_name(name, lost, cards))
    };
    Ok((groups, lost.iter().filter(is_wanted).cloned().collect()))
}

/// A lost card does not tell its UUID, so any UUID that names no other card may be its own.
fn may_name(name: &str, lost: &LostCard, cards: &[Card]) -> bool {
    if has_prefix(&name.to_ascii_lowercase()) || is_uuid(name) {
        !cards.iter().any(|card| is_named(card, name))
    } else {
        index_in(name) == Some(lost.index)
    }
}

fn take<'a>(
    taken: &mut BTreeSet<&'a str>,
    card: &'a Card,
    group_size: usize,
) -> Result<(), Failure> {
    let problem = if !taken.insert(&card.uuid.0) {
        "twice; a GPU can have only one daemon"
    } else if card.mig.is_some() && group_size > 1 {
        "in a group; a MIG instance needs a daemon of its own, so put spaces between them"
    } else {
        return Ok(());
    };
    Err(Failure::new(Exit::WrongSettings, format!("--gpu names GPU {} {problem}", card.alias())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpus::parse_card;

    /// The indices of the groups and of the lost cards, on a machine with GPUs 0 to 2 and `lost`.
    fn chosen(lost: &[u32], values: &[&str]) -> Option<(Vec<Vec<u32>>, Vec<u32>)> {
        let rows = ["0, GPU-a, A, 1", "1, GPU-b, B, 1", "2, GPU-c1, C, 1"];
        let inventory = Inventory {
            cards: rows.into_iter().filter_map(parse_card).collect(),
            lost: lost.iter().map(|&index| LostCard { index, cause: String::new() }).collect(),
        };
        let values: Vec<_> = values.iter().map(ToString::to_string).collect();
        let (groups, lost) = groups(&inventory, &values).ok()?;
        let indices = |group: &Vec<Card>| group.iter().map(|card| card.index).collect();
        Some((groups.iter().map(indices).collect(), lost.iter().map(|it| it.index).collect()))
    }

    #[test]
    fn groups_as_people_type_them() {
        let indices = |values: &[&str]| chosen(&[], values).map(|it| it.0);
        assert_eq!(indices(&[]), Some(vec![vec![0], vec![1], vec![2]]));
        assert_eq!(indices(&[" All "]), indices(&[]));
        assert_eq!(indices(&["2, GPU-a", "1"]), Some(vec![vec![2, 0], vec![1]]));
        assert_eq!(indices(&["0 1,2"]), Some(vec![vec![0], vec![1, 2]]));
        for values in [&["0", "0,1"][..], &["0,GPU-a"], &["0,"], &["3"], &["GPU-d"]] {
            assert_eq!(indices(values), None, "{values:?}");
        }
    }

    #[test]
    fn a_lost_card_takes_only_its_own_group_with_it() {
        let chosen = |value| chosen(&[3, 4], &[value]);
        assert_eq!(chosen("all"), Some((vec![vec![0], vec![1], vec![2]], vec![3, 4])));
        assert_eq!(chosen("gpu-c"), Some((vec![vec![2]], vec![])));
        assert_eq!(chosen("0,3 1"), Some((vec![vec![1]], vec![3])));
        assert_eq!(chosen("4:0 4:1"), Some((vec![], vec![4])));
        assert_eq!(chosen("GPU-d 0"), Some((vec![vec![0]], vec![3, 4])));
        for mistake in ["5", "first", "0,3 0", "GPU-"] {
            assert_eq!(chosen(mistake), None, "{mistake}");
        }
    }
}
