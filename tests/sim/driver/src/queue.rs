//! A stream's work. Each kernel is given its start and end when it is queued, so the queue runs
//! dry with no help from a thread, in a stopped or dead process too.

use std::collections::VecDeque;

use mps_shim_sim::clock::Nanos;
use mps_shim_sim::meeting::Meeting;

pub type HostFunction = unsafe extern "C" fn(usize);

#[derive(Clone, Copy)]
pub enum Task {
    /// Its length, and the address that it writes to, or 0.
    Kernel(Nanos, u64),
    /// With the address of the ranks' words, and its own rank.
    Meet(Meeting, u64, u64),
    IllegalAccess,
    Assert,
    Callback(HostFunction, usize),
}

#[derive(Default)]
pub struct Queue {
    /// When each unfinished kernel at the head ends.
    ends: VecDeque<Nanos>,
    /// What comes after those, at no known time: a callback, or a kernel that faults or meets.
    barrier: Option<Task>,
    behind_barrier: VecDeque<Task>,
    finished: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.ends.len() + usize::from(self.barrier.is_some()) + self.behind_barrier.len()
    }

    /// How many tasks were ever queued.
    pub fn issued(&self) -> u64 {
        self.finished + self.len() as u64
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }

    pub fn push(&mut self, task: Task) {
        self.behind_barrier.push_back(task);
    }

    /// Gives the next task whose start can be told, and that start.
    pub fn schedule(&mut self, now: Nanos) -> Option<(Task, Nanos)> {
        let task = self.behind_barrier.pop_front_if(|_| self.barrier.is_none())?;
        let start = self.ends.back().map_or(now, |&end| end.max(now));
        match task {
            Task::Kernel(length, _) => self.ends.push_back(start.saturating_add(length)),
            _ => self.barrier = Some(task),
        }
        Some((task, start))
    }

    pub fn advance(&mut self, now: Nanos) {
        while self.ends.pop_front_if(|end| *end <= now).is_some() {
            self.finished += 1;
        }
    }

    pub fn next_end(&self) -> Option<Nanos> {
        self.ends.front().copied()
    }

    pub fn due_callback(&self) -> Option<(HostFunction, usize)> {
        match self.barrier {
            Some(Task::Callback(function, data)) if self.ends.is_empty() => Some((function, data)),
            _ => None,
        }
    }

    /// With the address of the ranks' words.
    pub fn due_meeting(&self) -> Option<(Meeting, u64)> {
        match self.barrier {
            Some(Task::Meet(meeting, address, _)) if self.ends.is_empty() => {
                Some((meeting, address))
            }
            _ => None,
        }
    }

    pub fn finish_barrier(&mut self) {
        self.barrier = None;
        self.finished += 1;
    }
}
