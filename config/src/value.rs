//! Single values, as files and command lines spell them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use quorum::{Address, Host, MAX_NAME};

use super::LocalAddress;

pub fn parse_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Reads `3s`, `1min 30s` or bare milliseconds, to the millisecond.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let in_millis = |duration: Duration| u64::try_from(duration.as_millis()).ok();
    let millis = text.parse().ok().or_else(|| in_millis(humantime::parse_duration(&text.to_lowercase()).ok()?));
    millis.map(Duration::from_millis).ok_or_else(|| format!("{text:?} is not a time such as 3s or 500ms"))
}

pub fn format_duration(duration: Duration) -> String {
    match duration.subsec_millis() {
        0 => format!("{}s", duration.as_secs()),
        _ => format!("{}ms", duration.as_millis()),
    }
}

/// The name of a cluster, node, user or group, without the spaces around it.
pub fn check_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let reorders_text = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if name.is_empty() {
        Err("it is empty".to_owned())
    } else if name.len() > MAX_NAME {
        Err(format!("it is longer than {MAX_NAME} bytes"))
    } else if name.contains(|c: char| c.is_control() || reorders_text(c)) {
        Err(format!("{name:?} holds a control character"))
    } else {
        Ok(name.to_owned())
    }
}

fn parse_port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
}

/// Splits `host`, `host:port`, `[v6]` and `[v6]:port`; a bare IPv6 address has no port.
fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(parse_port(port)?)),
        _ => (text, None),
    };
    Ok((host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port))
}

/// Reads an IPv4 address, an IPv6 address or a host name, with or without a port.
pub fn parse_address(text: &str) -> Result<Address, String> {
    let text = text.trim();
    if text.contains('/') {
        return Err(format!("{text:?} has a `/`, and only [local] takes a subnet"));
    }
    if text.contains('%') {
        return Err(format!("{text:?} has a zone, which only a config file takes; leave it out here"));
    }
    let (host, port) = split_port(text)?;
    let host = match host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(ip) if ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST => {
            return Err(format!("{ip} is not the address of one host"));
        }
        Ok(ip) => Host::Ip(ip),
        Err(_) if is_host_name(host) => Host::Name(host.to_owned()),
        Err(_) => return Err(format!("{text:?} is neither an IP address nor a host name")),
    };
    Ok(Address { host, port })
}

fn is_host_name(text: &str) -> bool {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| !label.is_empty() && label.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
    // A resolver would read 192.0.2.011 as octal, and 10.1 as 10.0.0.1.
    let ends_in_number = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    text.len() <= MAX_NAME && name.split('.').all(is_label) && !ends_in_number
}

/// As `parse_address`, or a subnet: `192.0.2.0/24`, `2001:db8::/64:5407`.
pub fn parse_local_address(text: &str) -> Result<LocalAddress, String> {
    let Some((network, rest)) = text.split_once('/') else { return parse_address(text).map(LocalAddress::Plain) };
    let (prefix, port) = split_port(rest)?;
    match (network.parse::<IpAddr>(), prefix.parse::<u8>()) {
        (Ok(network), Ok(prefix)) if prefix <= if network.is_ipv4() { 32 } else { 128 } => {
            Ok(LocalAddress::Subnet { network, prefix, port })
        }
        _ => Err(format!("{text:?} is not a subnet such as 192.0.2.0/24")),
    }
}

/// A port alone means loopback.
pub fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let bare_port = text.bytes().all(|byte| byte.is_ascii_digit());
    let (host, port) = if bare_port { ("", Some(parse_port(text)?)) } else { split_port(text)? };
    let port = port.ok_or_else(|| format!("{text:?} has no port"))?;
    if host.is_empty() || host.eq_ignore_ascii_case("localhost") {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    host.parse().map(|ip| SocketAddr::new(ip, port)).map_err(|_| format!("{host:?} is not an IP address"))
}
