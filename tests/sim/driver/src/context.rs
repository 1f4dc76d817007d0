//! One context: its lock, its errors, and launching and waiting.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use mps_shim_sim::clock::{self, MILLISECOND, Nanos};
use mps_shim_sim::code::{self, Result};
use mps_shim_sim::machine::Gpu;
use mps_shim_sim::protocol::Request;
use parking_lot::FairMutex;

use crate::link::Link;
use crate::queue::Task;
use crate::session::Session;
use crate::state::{Handle, Mark, State};
use crate::threads::EventHandler;

const QUEUE_ROOM: usize = 1024;
const FAULT_DELAY: Nanos = 25 * MILLISECOND;
const MEETING_POLL: Duration = Duration::from_micros(500);

pub struct Context {
    pub session: &'static Session,
    pub gpu: Gpu,
    pub id: usize,
    pub handle: Handle,
    /// The lock that a parked thread may hold. Unlike `state`, it is kept through some waits.
    /// Like the real one, it is handed to the next thread that waits for it.
    lock: FairMutex<()>,
    state: Mutex<State>,
    resources: Mutex<Option<(EventHandler, Vec<OwnedFd>)>>,
}

impl Context {
    pub fn open(
        session: &'static Session,
        gpu: Gpu,
        id: usize,
        handle: Handle,
        size_mib: u64,
    ) -> Result<Self> {
        let files = session.link().map_or(Ok(Vec::new()), |link| link.open_context(id, gpu))?;
        let resources = Mutex::new(Some((EventHandler::start()?, files)));
        let state = Mutex::new(State::new(id, size_mib));
        Ok(Self { session, gpu, id, handle, lock: FairMutex::new(()), state, resources })
    }

    /// Waits for the queued work first, and so hurts nobody.
    pub fn close(&self) {
        let _lock = self.lock.lock();
        let _ = self.wait_until(|state| (state.queued() == 0).then_some(()));
        self.state().closed = true;
        self.session.page.wake();
        if let Some((event_handler, _files)) = self.resources.lock().unwrap().take() {
            event_handler.stop();
        }
        if let Some(link) = self.session.link() {
            link.tell(&Request::CloseContext { id: self.id });
        }
    }

    /// The state as it is now, without the context's lock or a look for errors.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap();
        let now = clock::now();
        state.streams.values_mut().for_each(|stream| stream.queue.advance(now));
        state
    }

    /// Does something short under the context's lock, unless there is a sticky error.
    pub fn locked<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let _lock = self.lock.lock();
        let mut state = self.state();
        self.sticky_error(&state).and_then(|()| action(&mut state))
    }

    /// Waits for all queued work and then acts, keeping other threads from launching meanwhile.
    pub fn when_idle<T>(&self, mut action: impl FnMut(&mut State) -> T) -> Result<T> {
        let _lock = self.lock.lock();
        self.wait_until(|state| (state.queued() == 0).then(|| action(state)))
    }

    pub fn wait_for(&self, mark: impl FnOnce(&mut State) -> Result<Mark>) -> Result {
        let mark = self.locked(mark)?;
        self.wait_until(|state| state.has_reached(&mark).then_some(()))
    }

    pub fn query(&self, mark: impl FnOnce(&mut State) -> Result<Mark>) -> Result {
        self.locked(|state| {
            self.lost_server()?;
            let mark = mark(state)?;
            state.has_reached(&mark).then_some(()).ok_or(code::NOT_READY)
        })
    }

    pub fn launch(self: &Arc<Self>, stream: Handle, tasks: &[Task]) -> Result {
        let _lock = self.lock.lock();
        self.wait_until(|state| {
            let is_full = state.queued() >= QUEUE_ROOM;
            match state.stream(stream) {
                Err(code) => return Some(Err(code)),
                Ok(stream) => match &mut stream.capture {
                    Some(capture) => return Some(capture.add(tasks)),
                    None if is_full => return None,
                    None => tasks.iter().for_each(|&task| stream.queue.push(task)),
                },
            }
            tasks.iter().for_each(|&task| self.announce_if_meeting(state, task));
            self.schedule(state, stream);
            Some(Ok(()))
        })?
    }

    /// Peers see a launch at once, so that it counts even if this process then stops or dies.
    fn announce_if_meeting(self: &Arc<Self>, state: &mut State, task: Task) {
        let Task::Meet(meeting, address, rank) = task else { return };
        let is_first = !std::mem::replace(&mut state.has_meeting_thread, true);
        let Some((memory, _)) = state.shared_at(address) else { return };
        if is_first {
            self.session.link().inspect(|link| link.show_meeting_memory(&memory.file));
            let context = Arc::clone(self);
            thread::spawn(move || context.run_meetings());
        }
        self.session.page.work(self.gpu).add_meeting(meeting);
        meeting.arrive(&memory.file, rank);
    }

    fn run_meetings(self: Arc<Self>) {
        let due = |state: &mut State| {
            let mut streams = state.streams.iter();
            streams.find_map(|(&handle, stream)| Some((handle, stream.queue.due_meeting()?)))
        };
        while let Ok((handle, (meeting, address))) = self.wait_until(due) {
            let mut state = self.state();
            if state.shared_at(address).is_some_and(|(it, _)| meeting.have_all_come(&it.file)) {
                state.streams.entry(handle).and_modify(|stream| stream.queue.finish_barrier());
                self.schedule(&mut state, handle);
                self.session.page.wake();
            } else {
                drop(state);
                thread::sleep(MEETING_POLL);
            }
        }
    }

    fn schedule(self: &Arc<Self>, state: &mut State, stream: Handle) {
        let (now, session, gpu) = (clock::now(), self.session, self.gpu);
        while let Some((task, start)) =
            state.stream(stream).ok().and_then(|s| s.queue.schedule(now))
        {
            let at = start.saturating_add(FAULT_DELAY);
            match (task, session.link()) {
                (Task::Kernel(length, target), _) => {
                    let end = start.saturating_add(length);
                    session.page.work(gpu).add_kernel(start, end);
                    if let Some((memory, offset)) = state.shared_at(target) {
                        memory.stamp_until(offset, end);
                    }
                    continue;
                }
                (Task::IllegalAccess, Some(link)) => link.tell(&Request::IllegalAccess { gpu, at }),
                (Task::IllegalAccess, None) => state.own_fault = Some((at, code::ILLEGAL_ADDRESS)),
                (Task::Assert, _) => state.own_fault = Some((at, code::ASSERT)),
                (Task::Meet(..), _) => {}
                (Task::Callback(..), _) if state.has_callback_thread => {}
                (Task::Callback(..), _) => {
                    state.has_callback_thread = true;
                    let context = Arc::clone(self);
                    // It keeps the program's name, as the real one does.
                    thread::spawn(move || context.run_callbacks());
                }
            }
            session.page.wake();
        }
    }

    #[allow(unsafe_code)]
    fn run_callbacks(self: Arc<Self>) {
        let due = |state: &mut State| {
            let mut streams = state.streams.iter();
            streams.find_map(|(&handle, stream)| Some((handle, stream.queue.due_callback()?)))
        };
        while let Ok((handle, (function, data))) = self.wait_until(due) {
            // SAFETY: the program gave this function and its argument to `cuLaunchHostFunc`.
            unsafe { function(data) };
            let mut state = self.state();
            state.streams.entry(handle).and_modify(|stream| stream.queue.finish_barrier());
            self.schedule(&mut state, handle);
            self.session.page.wake();
        }
    }

    fn wait_until<T>(&self, mut outcome: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        loop {
            let seen = self.session.page.changes();
            let mut state = self.state();
            self.sticky_error(&state).and_then(|()| self.lost_server())?;
            if let Some(outcome) = outcome(&mut state) {
                return Ok(outcome);
            }
            let deadline = state.next_change();
            drop(state);
            self.session.page.sleep(seen, deadline);
        }
    }

    fn sticky_error(&self, state: &State) -> Result {
        match state.own_fault {
            _ if state.closed => Err(code::CONTEXT_DESTROYED),
            Some((time, code)) if time <= clock::now() => Err(code),
            _ => self.session.page.work(self.gpu).health(),
        }
    }

    /// Shows only in calls that need the GPU.
    fn lost_server(&self) -> Result {
        if self.session.link().is_some_and(Link::is_lost) { Err(code::SERVER_LOST) } else { Ok(()) }
    }
}
