//! The messages of Nomad's plugin protocol, with only the fields that this plugin uses. The numbers
//! are the protocol's, and the names are ours.

use std::collections::BTreeMap;

use prost::Message;

pub const SERVING: i32 = 1;
pub const DEVICE_PLUGIN: i32 = 3;

#[derive(Clone, PartialEq, Message)]
pub struct Health {
    #[prost(int32, tag = "1")]
    pub status: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct PluginInfo {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(string, repeated, tag = "2")]
    pub api_versions: Vec<String>,
    #[prost(string, tag = "3")]
    pub version: String,
    #[prost(string, tag = "4")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Schema {
    #[prost(message, optional, tag = "1")]
    pub spec: Option<Spec>,
}

/// A part of the `config` block. It has one of its fields.
#[derive(Clone, PartialEq, Message)]
pub struct Spec {
    #[prost(message, optional, tag = "1")]
    pub block: Option<BlockSpec>,
    #[prost(message, optional, tag = "3")]
    pub setting: Option<SettingSpec>,
}

#[derive(Clone, PartialEq, Message)]
pub struct BlockSpec {
    #[prost(btree_map = "string, message", tag = "1")]
    pub parts: BTreeMap<String, Spec>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SettingSpec {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub hcl_type: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SetConfig {
    #[prost(bytes = "vec", tag = "1")]
    pub msgpack: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Fingerprint {
    #[prost(message, repeated, tag = "1")]
    pub groups: Vec<DeviceGroup>,
}

/// Nomad takes all the devices of a request from one group.
#[derive(Clone, PartialEq, Message)]
pub struct DeviceGroup {
    #[prost(string, tag = "1")]
    pub vendor: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(message, repeated, tag = "4")]
    pub devices: Vec<Device>,
    #[prost(btree_map = "string, message", tag = "5")]
    pub attributes: BTreeMap<String, Attribute>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub is_healthy: bool,
    #[prost(string, tag = "3")]
    pub why_unhealthy: String,
}

/// It has a number or a text.
#[derive(Clone, PartialEq, Message)]
pub struct Attribute {
    #[prost(int64, optional, tag = "2")]
    pub number: Option<i64>,
    #[prost(string, optional, tag = "3")]
    pub text: Option<String>,
    #[prost(string, tag = "5")]
    pub unit: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Reserve {
    #[prost(string, repeated, tag = "1")]
    pub device_ids: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Reserved {
    #[prost(message, optional, tag = "1")]
    pub task: Option<TaskAdditions>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskAdditions {
    #[prost(btree_map = "string, string", tag = "1")]
    pub variables: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "3")]
    pub nodes: Vec<DeviceNode>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub task_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(bool, tag = "3")]
    pub is_read_only: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceNode {
    #[prost(string, tag = "1")]
    pub task_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(string, tag = "3")]
    pub permissions: String,
}

/// Protobuf's duration or timestamp, less its nanoseconds.
#[derive(Clone, PartialEq, Message)]
pub struct Seconds {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct StatsRequest {
    #[prost(message, optional, tag = "1")]
    pub interval: Option<Seconds>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Stats {
    #[prost(message, repeated, tag = "1")]
    pub groups: Vec<GroupStats>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GroupStats {
    #[prost(string, tag = "1")]
    pub vendor: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub by_device: BTreeMap<String, DeviceStats>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceStats {
    #[prost(message, optional, tag = "1")]
    pub summary: Option<Stat>,
    #[prost(message, optional, tag = "2")]
    pub details: Option<StatDetails>,
    #[prost(message, optional, tag = "3")]
    pub unix_time: Option<Seconds>,
}

#[derive(Clone, PartialEq, Message)]
pub struct StatDetails {
    #[prost(btree_map = "string, message", tag = "2")]
    pub by_name: BTreeMap<String, Stat>,
}

/// It has a number or a text, each in a wrapper message.
#[derive(Clone, PartialEq, Message)]
pub struct Stat {
    #[prost(message, optional, tag = "3")]
    pub number: Option<i64>,
    #[prost(message, optional, tag = "4")]
    pub out_of: Option<i64>,
    #[prost(message, optional, tag = "5")]
    pub text: Option<String>,
    #[prost(string, tag = "7")]
    pub unit: String,
}
