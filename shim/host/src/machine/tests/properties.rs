//! Whatever happens in whatever order, the assertions of the world and the play hold, and so do these.

use std::collections::BTreeMap;

use mps_shim_protocol::operator::Order;
use proptest::prelude::*;
use proptest::sample::select;

use super::play::{Happening, NAMES, Play};
use super::{GROUPS, KILLED, SUCCESS, gpu};
use crate::machine::Event;

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    type Verb = fn(String) -> Order;
    let for_gpus: Vec<Verb> =
        vec![Order::Cordon, Order::Uncordon, Order::Uncordon, Order::Evacuate, Order::Replace];
    let for_tenants: Vec<Verb> = vec![Order::Isolate, Order::Release];
    let (which, group) = (|| 0..9usize, || 0..GROUPS.len());
    let one = prop_oneof![
        8 => prop_oneof![0..400u64, 0..12_000u64].prop_map(Happening::Wait),
        5 => group().prop_map(|group| Happening::Bare { group }),
        7 => (group(), prop::option::weighted(0.3, 0..7u8), 0..NAMES)
            .prop_map(|(group, cell, name)| Happening::Tenant { group, cell, name }),
        4 => (which(), select(vec![KILLED, SUCCESS]))
            .prop_map(|(which, status)| Happening::Leave { which, status }),
        2 => which().prop_map(Happening::BadKernel),
        2 => which().prop_map(Happening::DeathInALongKernel),
        3 => which().prop_map(Happening::Stuck),
        2 => (which(), any::<bool>()).prop_map(|(which, is_on)| Happening::Wedge(which, is_on)),
        1 => (which(), any::<bool>()).prop_map(|(which, is_on)| Happening::Silence(which, is_on)),
        1 => which().prop_map(Happening::Truncate),
        1 => which().prop_map(Happening::Quit),
        1 => which().prop_map(Happening::ControlDies),
        1 => (0..3u32, any::<bool>()).prop_map(|(card, is_lost)| Happening::LoseCard(card, is_lost)),
        4 => (select(for_gpus), 0..3u32).prop_map(|(verb, card)| Happening::Order(verb(gpu(card).0))),
        2 => (select(for_tenants), 0..NAMES)
            .prop_map(|(verb, name)| Happening::Order(verb(format!("tenant{name}")))),
        1 => any::<bool>().prop_map(Happening::Exclusive),
        2 => Just(Happening::Restart),
    ];
    prop::collection::vec(one, 0..80)
}

proptest! {
    #[test]
    fn in_the_end_each_group_has_one_working_server_and_nothing_else(happenings in happenings()) {
        let mut play = Play::of("", happenings);
        play.everyone_leaves();
        play.mend_everything();
        let world = &mut play.world;
        world.wait(120_000);
        prop_assert_eq!((world.servers.len(), world.links.len()), (GROUPS.len(), GROUPS.len()));
        prop_assert!(world.servers.values().all(|server| !server.is_wedged));
        prop_assert!(world.followed.is_empty() && world.kept.is_empty() && world.machine.tenants.known_pids().is_empty());
        for card in world.machine.listing(world.now).gpus {
            prop_assert!(card.state == "ready" && card.tenants.is_empty() && card.blind.is_empty());
            prop_assert_eq!(card.servers.len(), 1);
        }
    }

    #[test]
    fn once_all_is_mended_nobody_is_left_waiting(happenings in happenings()) {
        let mut play = Play::of("", happenings);
        play.mend_everything();
        (0..12).for_each(|_| play.enact(0, Happening::Wait(5000)));
        // Old servers that keep their clients can leave no room for another.
        let is_full = |card: &mps_shim_protocol::status::host::Card| card.start_failure.is_some();
        prop_assume!(!play.world.machine.listing(play.world.now).gpus.iter().any(is_full));
        prop_assert_eq!(play.waiting(), 0);
    }

    #[test]
    fn an_evacuation_leaves_nothing_on_its_group_and_the_other_in_service(happenings in happenings()) {
        let mut play = Play::of("", happenings);
        play.mend_everything();
        play.enact(0, Happening::Order(Order::Evacuate(gpu(2).0)));
        play.everyone_leaves();
        let world = &mut play.world;
        world.wait(60_000);
        prop_assert!(world.servers.values().all(|server| server.place.group == 0));
        prop_assert_eq!(Vec::from_iter(world.open_cards.clone()), [gpu(0)]);
        let states = world.machine.listing(world.now).gpus.into_iter().map(|card| card.state);
        prop_assert_eq!(Vec::from_iter(states), ["ready", "evacuated", "evacuated"]);
    }

    #[test]
    fn a_stop_ends_in_time_and_keeps_servers_only_if_asked(happenings in happenings(), keeps: bool) {
        let Play { mut world, .. } = Play::of(if keeps { "--keep-servers" } else { "" }, happenings);
        let links = world.links.clone();
        world.tell([Event::Stop]);
        world.wait(8000);
        prop_assert!(world.has_exited);
        prop_assert_eq!(world.links, if keeps { links } else { BTreeMap::new() });
        prop_assert!(keeps || world.servers.is_empty());
    }
}
