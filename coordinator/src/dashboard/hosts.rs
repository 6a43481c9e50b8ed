//! Keeping other sites' pages away: by their own origin, or by a name of theirs that has been pointed at this machine.

use axum::http::{
    HeaderMap, Uri,
    header::{HOST, ORIGIN},
    uri::Authority,
};
use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName},
    server::ParsedCertificate,
};

pub struct Hosts {
    /// The names in it are the coordinator's own.
    pub certificate: Option<CertificateDer<'static>>,
    /// Those of `--allow-host`, under which a proxy serves the dashboard.
    pub proxies: Vec<String>,
}

impl Hosts {
    pub fn admit(&self, uri: &Uri, headers: &HeaderMap) -> Result<(), &'static str> {
        // HTTP/2 has the host in the request's target.
        let host = uri.authority().cloned().or_else(|| Authority::try_from(headers.get(HOST)?.as_bytes()).ok());
        let host = host.filter(|host| self.is_own(host.host())).ok_or(
            "this is not one of the coordinator's names; put it in the certificate, or give it to `--allow-host`",
        )?;
        let Some(origin) = headers.get(ORIGIN) else { return Ok(()) };
        let origin = Uri::try_from(origin.as_bytes()).ok().and_then(|origin| origin.into_parts().authority);
        let own = origin.is_some_and(|origin| origin == host || self.is_proxy(origin.host()));
        own.then_some(()).ok_or("only the dashboard's own page may call it")
    }

    fn is_proxy(&self, host: &str) -> bool {
        self.proxies.iter().any(|proxy| proxy.eq_ignore_ascii_case(host))
    }

    fn is_own(&self, host: &str) -> bool {
        let certified = |name| {
            let certificate = self.certificate.as_ref().and_then(|der| ParsedCertificate::try_from(der).ok());
            certificate.is_some_and(|certificate| verify_server_name(&certificate, name).is_ok())
        };
        match &ServerName::try_from(host.trim_matches(['[', ']'])) {
            // Nobody else can point an address anywhere.
            Ok(ServerName::IpAddress(_)) => true,
            Ok(name) => host.eq_ignore_ascii_case("localhost") || self.is_proxy(host) || certified(name),
            Err(_) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_needs_a_known_host_and_no_foreign_origin() {
        let certificate = rcgen::generate_simple_self_signed(["head.test".to_owned()]).unwrap().cert.der().clone();
        let hosts = Hosts { certificate: Some(certificate), proxies: vec!["proxy.test".to_owned()] };
        for (host, origin, admitted) in [
            ("127.0.0.1:7468", None, true),
            ("[::1]:7468", Some("http://[::1]:7468"), true),
            ("localhost:1", Some("http://localhost:1"), true),
            ("HEAD.test", Some("https://head.test"), true),
            ("head.test:7468", Some("https://proxy.test"), true),
            ("proxy.test", None, true),
            ("other.test", None, false),
            ("other.test", Some("http://other.test"), false),
            ("localhost.other.test", None, false),
            ("localhost:1", Some("http://localhost:2"), false),
            ("localhost", Some("null"), false),
            ("", None, false),
        ] {
            let given = [Some((HOST, host)), origin.map(|origin| (ORIGIN, origin))].into_iter().flatten();
            let headers = given.map(|(name, value)| (name, value.parse().unwrap())).collect();
            assert_eq!(hosts.admit(&Uri::from_static("/"), &headers).is_ok(), admitted, "{host} {origin:?}");
        }
    }
}
