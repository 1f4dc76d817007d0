//! What a module may read and ask for during one step, besides its own state.

use std::rc::Rc;

use super::event::Action;
use super::facts::{Group, Time};
use crate::options::Rules;

pub struct Turn {
    /// The time of the previous step. Whatever the logs report now happened after it, which can be
    /// long ago if the daemon was suspended.
    pub previous: Time,
    pub now: Time,
    pub rules: Rules,
    pub groups: Rc<Vec<Group>>,
    actions: Vec<Action>,
    wake_at: Option<Time>,
}

impl Turn {
    pub fn new(previous: Time, now: Time, rules: Rules, groups: Rc<Vec<Group>>) -> Self {
        Self { previous, now, rules, groups, actions: Vec::new(), wake_at: None }
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    /// Asks for a step at this time, unless it has passed. Each step must ask anew.
    pub fn wake_at(&mut self, time: Time) {
        if time > self.now {
            self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
    }

    /// The UUID by which the log and the history name a group.
    pub fn gpu(&self, group: usize) -> &str {
        self.groups[group].uuid()
    }

    /// The actions, and the time of the next step.
    pub fn finish(self) -> (Vec<Action>, Option<Time>) {
        (self.actions, self.wake_at)
    }
}
