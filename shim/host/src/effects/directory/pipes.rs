//! What is in each pipe directory, and putting it back after a tenant has changed it.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use mps_shim_mps::greeting::SOCKET;
use mps_shim_mps::protocol3;
use mps_shim_protocol::host::{STANDING_ORDERS, StandingOrders};

use super::{Directory, Error, Root, SERVERS, identity};
use crate::machine::{Adopted, Place, ServerId};

/// The target of the `control` link. Shims recognise this daemon's pipe directories by `control`
/// being a symbolic link.
pub const SERVER_SOCKET: &str = "server.socket";
/// A control daemon will not start in a directory where this file is locked. So linking our
/// server's lock here keeps a tenant's `nvidia-cuda-mps-control -d` from taking over `control`,
/// even while no mps-shim daemon runs.
pub const LOCK: &str = "control_lock";

pub struct PostedOrders {
    /// `None` if there are no orders, and so no file.
    text: Option<Vec<u8>>,
    /// The inode and change time of the file that we wrote, which show whether anybody has changed
    /// it since.
    stamp: Option<Stamp>,
}

type Stamp = (u64, i64, i64);

fn stamp(found: Metadata) -> Stamp {
    (found.ino(), found.ctime(), found.ctime_nsec())
}

impl Root {
    /// The group's pipe directory, which is made if need be.
    pub fn pipes(&self, group: usize) -> Result<Directory, Error> {
        let pipes = self.top().ensure_child(&self.name_of(group));
        pipes.map_err(|cause| Error::Prepare(self.pipes_path(group), cause))
    }

    fn pipes_of(&self, place: &Place) -> Result<Directory, Error> {
        let pipes = self.pipes(place.group)?;
        let Some(cell) = place.directory() else { return Ok(pipes) };
        pipes.ensure_child(&cell).map_err(|cause| self.cannot_prepare(place, cause))
    }

    fn cannot_prepare(&self, place: &Place, cause: io::Error) -> Error {
        let path = self.pipes_path(place.group).join(place.directory().unwrap_or_default());
        Error::Prepare(path, cause)
    }

    fn home(&self, id: ServerId) -> io::Result<Directory> {
        self.top().child(SERVERS)?.child(&id.to_string())
    }

    pub fn link(&self, id: ServerId, place: &Place) -> Result<(), Error> {
        self.reclaim()?;
        let home = self.home(id).map_err(|cause| Error::Prepare(self.server(id), cause))?;
        self.publish(&home, place)?;
        self.links.borrow_mut().insert(place.clone(), id);
        Ok(())
    }

    /// Links the server's socket and lock into the place's pipe directory. Each entry is replaced
    /// atomically, since a client that finds no socket runs outside MPS.
    fn publish(&self, home: &Directory, place: &Place) -> Result<Directory, Error> {
        let (pipes, drafts) = (self.pipes_of(place)?, self.top());
        let published = with_socket(home, |directory, socket| {
            // A tenant's `chmod -R` reaches the socket itself through our hard link.
            if socket.mode() & 0o666 != 0o666 {
                directory.set_mode(SOCKET, 0o666)?;
            }
            pipes.put_hard_link(SERVER_SOCKET, (directory, SOCKET), &drafts)?;
            pipes.put_symlink(SOCKET, SERVER_SOCKET, &drafts)?;
            match home.inspect(LOCK) {
                Some(_) => pipes.put_hard_link(LOCK, (home, LOCK), &drafts),
                None => Ok(()),
            }
        });
        published.map(|()| pipes).map_err(|cause| self.cannot_prepare(place, cause))
    }

    pub fn unlink(&self, place: &Place) {
        self.links.borrow_mut().remove(place);
        if let Ok(pipes) = self.top().child(&self.name_of(place.group)) {
            match place.directory() {
                Some(cell) => pipes.remove(&cell),
                None => withdraw(&pipes),
            }
        }
    }

    /// The linked servers whose own sockets have been deleted, so that they can't be reached or
    /// linked again.
    pub fn displaced_servers(&self) -> Vec<ServerId> {
        let is_gone = |&id: &ServerId| {
            let socket = self.home(id).and_then(|home| with_socket(&home, |_, _| Ok(())));
            // Any other error, such as a lack of descriptors, says nothing about the server.
            socket.is_err_and(|error| {
                matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
            })
        };
        self.links.borrow().values().copied().filter(is_gone).collect()
    }

    /// Restores the contents of the group's pipe directories, and returns those directories.
    pub fn repair_pipes(&self, group: usize) -> Result<Vec<Directory>, Error> {
        let pipes = self.pipes(group)?;
        self.warn_if_closed(group, &pipes);
        let links = self.links.borrow();
        if !links.contains_key(&Place::common(group)) {
            withdraw(&pipes);
        }
        let mut directories = vec![pipes];
        let mut result = self.post_orders_of(group);
        for (place, &id) in links.iter().filter(|(place, _)| place.group == group) {
            // A server whose own directory is gone is about to be replaced.
            let Ok(home) = self.home(id) else { continue };
            let published = self.publish(&home, place);
            result = result.and(published.map(|directory| directories.push(directory)));
        }
        result.map(|()| directories)
    }

    /// Warns if the pipe directory has lost search permissions. The operator may have removed them
    /// on purpose, so they are not restored.
    fn warn_if_closed(&self, group: usize, pipes: &Directory) {
        let Ok(mode) = pipes.file().metadata().map(|found| found.mode()) else { return };
        let before = self.modes.borrow_mut().insert(group, mode);
        if before.is_some_and(|before| before & !mode & 0o111 != 0) {
            tracing::warn!(
                directory = ?self.pipes_path(group),
                "somebody has closed the pipe directory to some users, whose tenants now find no MPS; \
                 `chmod 755` opens it again"
            );
        }
    }

    pub fn set_orders(&self, group: usize, orders: &StandingOrders) {
        let text = serde_json::to_vec(orders).ok().filter(|_| *orders != StandingOrders::default());
        let mut posted = self.orders.borrow_mut();
        if posted.get(&group).is_none_or(|posted| posted.text != text) {
            posted.insert(group, PostedOrders { text, stamp: None });
        }
    }

    /// Brings every group's file up to date, and gives the first failure.
    pub fn post_orders(&self) -> Result<(), Error> {
        let results: Vec<_> = (0..self.group_count()).map(|it| self.post_orders_of(it)).collect();
        results.into_iter().collect()
    }

    fn post_orders_of(&self, group: usize) -> Result<(), Error> {
        let mut posted = self.orders.borrow_mut();
        let Some(orders) = posted.get_mut(&group) else { return Ok(()) };
        let pipes = self.pipes(group)?;
        let found = pipes.inspect(STANDING_ORDERS).map(stamp);
        match &orders.text {
            None => found.iter().for_each(|_| pipes.remove(STANDING_ORDERS)),
            Some(_) if found.is_some() && found == orders.stamp => {}
            Some(text) => {
                let path = self.pipes_path(group).join(STANDING_ORDERS);
                let written = pipes.put_file(STANDING_ORDERS, text, 0o644, &self.top());
                written.map_err(|cause| Error::Prepare(path, cause))?;
                orders.stamp = pipes.inspect(STANDING_ORDERS).map(stamp);
            }
        }
        Ok(())
    }

    /// Whether newcomers to this place reach that server. This changes nothing, so following links
    /// is safe.
    pub fn leads_to(&self, id: ServerId, place: &Place) -> bool {
        let pipes = self.pipes_path(place.group).join(place.directory().unwrap_or_default());
        let [linked, own] = [pipes, self.server_pipes(id)].map(|it| fs::metadata(it.join(SOCKET)));
        linked.is_ok_and(|linked| own.is_ok_and(|own| identity(&linked) == identity(&own)))
    }

    /// An earlier release kept a control daemon's files in the pipe directory, with a link to them in
    /// `servers`. They are moved out of tenants' reach. The control daemon's path to them stays good.
    pub fn adopt_server(&self, server: &Adopted) {
        let (name, place) = (server.id.to_string(), &server.place);
        if server.is_current {
            self.links.borrow_mut().insert(place.clone(), server.id);
        }
        if let (Ok(pipes), Ok(servers)) = (self.pipes(place.group), self.servers())
            && servers.link_target(&name).is_some()
            && let Ok(home) = pipes.child(&name)
            && (!server.is_current || self.publish(&home, place).is_ok())
            && pipes.exchange(&name, &servers).is_ok()
        {
            pipes.remove(&name);
        }
    }
}

/// Finds the socket for a control daemon's clients, which under protocol 3 is one directory down.
fn with_socket(
    home: &Directory,
    use_it: impl FnOnce(&Directory, Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let below = home.child(protocol3::SERVER).ok();
    let directory = below.as_ref().unwrap_or(home);
    let socket = directory.inspect(SOCKET).filter(|found| found.file_type().is_socket());
    use_it(directory, socket.ok_or(io::ErrorKind::NotFound)?)
}

fn withdraw(pipes: &Directory) {
    [SOCKET, SERVER_SOCKET, LOCK].into_iter().for_each(|name| pipes.remove(name));
}
