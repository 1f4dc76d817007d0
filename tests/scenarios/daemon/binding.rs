//! No tenant with a shim gets past an order, whatever the daemon or its own script does.
