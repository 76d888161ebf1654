//! Stands between a client and the real server, and passes on what a test makes of each request.

use super::agent;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub struct Asked {
    pub path: String,
    pub authorization: String,
    pub body: Vec<u8>,
}

/// A status with any headers after it, and a body.
pub type Answered = (String, Vec<u8>);

impl Asked {
    pub fn pass_to(&self, url: &str) -> Answered {
        let request = agent().post(format!("{url}{}", self.path)).header("authorization", &self.authorization);
        let (response, mut body) = (request.send(&self.body).unwrap(), Vec::new());
        let status = response.status().to_string();
        response.into_body().into_reader().read_to_end(&mut body).unwrap();
        (status, body)
    }
}

type Rule = Arc<dyn Fn(&Asked) -> Answered + Send + Sync>;

pub struct Meddler {
    pub url: String,
    rule: Arc<Mutex<Rule>>,
    asked: Arc<Mutex<Vec<Asked>>>,
}

fn read(stream: &TcpStream) -> Option<Asked> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    let mut body = vec![0; header("content-length: ").parse().unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    Some(Asked { path: head.first()?.split(' ').nth(1)?.into(), authorization: header("authorization: ").into(), body })
}

impl Meddler {
    pub fn new(upstream: &str) -> Self {
        let (listener, upstream) = (TcpListener::bind("127.0.0.1:0").unwrap(), upstream.to_owned());
        let rule = Arc::new(Mutex::new(Arc::new(move |asked: &Asked| asked.pass_to(&upstream)) as Rule));
        let meddler = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            rule: rule.clone(),
            asked: Arc::default(),
        };
        let all = meddler.asked.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let (rule, all) = (rule.lock().unwrap().clone(), all.clone());
                std::thread::spawn(move || {
                    let asked = read(&stream)?;
                    all.lock().unwrap().push(asked.clone());
                    let (status, body) = rule(&asked);
                    stream
                        .write_all(&[format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n").into(), body].concat())
                        .ok()
                });
            }
        });
        meddler
    }

    pub fn set(&self, rule: impl Fn(&Asked) -> Answered + Send + Sync + 'static) {
        *self.rule.lock().unwrap() = Arc::new(rule);
    }

    /// The requests so far whose path ends so.
    pub fn asked(&self, end: &str) -> Vec<Asked> {
        self.asked.lock().unwrap().iter().filter(|asked| asked.path.ends_with(end)).cloned().collect()
    }
}
