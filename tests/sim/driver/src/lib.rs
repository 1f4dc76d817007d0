//! A simulated `libcuda.so.1`. It runs no GPU code: a kernel is a span of time.

mod api;
mod capture;
mod context;
mod contexts;
mod current;
mod knobs;
mod link;
mod queue;
mod session;
mod shared_memory;
mod state;
mod threads;
mod witness;
