//! Loading plugins, and the devices that they bring.
