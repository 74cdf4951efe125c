//! Headless Chromium, on a lab's network, driven by its DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value as Json, json};

use crate::harness::Lab;

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Json,
    /// What the pages have asked for, and the errors that they have had.
    pub requests: Vec<String>,
    pub errors: Vec<String>,
}

impl Browser {
    pub fn start(lab: &Lab) -> Self {
        // Tests run as root, where Chromium's sandbox does not start. It cannot be told to trust the lab's authority.
        let script = r#"exec chromium-headless-shell --no-sandbox --disable-gpu --disable-background-networking --no-proxy-server \
            --ignore-certificate-errors --user-data-dir="$0" --remote-debugging-pipe 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;
        let mut command = lab.cluster.site.in_hub("sh".as_ref());
        command.args(["-c", script]).arg(lab.folder().join("browser")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self { child, answers, session: Json::Null, requests: Vec::new(), errors: Vec::new() };
        browser.new_tab();
        browser
    }

    /// Gives the tab that it was in before.
    pub fn new_tab(&mut self) -> Json {
        let before = self.session.take();
        let target = self.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        self.session =
            self.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))["sessionId"].take();
        for method in ["Network.enable", "Runtime.enable"] {
            self.call(method, json!({}));
        }
        before
    }

    pub fn switch_to(&mut self, tab: Json) {
        self.session = tab;
    }

    pub fn set_width(&mut self, width: u32) {
        let metrics = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics);
    }

    /// `key` is "Tab" or "Enter".
    pub fn press(&mut self, key: &str) {
        let (code, text) = if key == "Enter" { (13, "\r") } else { (9, "") };
        for kind in ["keyDown", "keyUp"] {
            self.call(
                "Input.dispatchKeyEvent",
                json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text}),
            );
        }
    }

    pub fn type_into(&mut self, selector: &str, text: &str) {
        self.await_that(&format!("(document.querySelector({}).select(), true)", json!(selector)));
        self.evaluate(&format!("document.querySelector({}).focus()", json!(selector)));
        self.call("Input.insertText", json!({"text": text}));
    }

    #[track_caller]
    pub fn await_that(&mut self, condition: &str) {
        let held = lab::command::until(condition, || (self.evaluate(condition) == true).then_some(()));
        assert!(held.is_ok(), "{condition} never held of:\n{}\n{:?}", self.text("body"), self.errors);
    }

    fn call(&mut self, method: &str, params: Json) -> Json {
        let mut request = json!({"id": 1, "method": method, "params": params});
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        write!(self.child.stdin.as_ref().unwrap(), "{request}\0").unwrap();
        loop {
            let mut line = Vec::new();
            self.answers.read_until(0, &mut line).unwrap();
            assert_eq!(line.pop(), Some(0), "Chromium has ended, or is not installed");
            let mut message: Json = serde_json::from_slice(&line).unwrap();
            match message["method"].as_str() {
                None => return message["result"].take(),
                Some("Network.requestWillBeSent") => {
                    self.requests.push(message["params"]["request"]["url"].as_str().unwrap().into())
                }
                Some("Runtime.exceptionThrown") => self.errors.push(message["params"].to_string()),
                Some("Network.loadingFailed") => eprintln!("a request has failed: {}", message["params"]["errorText"]),
                Some(_) => {}
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url.trim()}));
    }

    /// Gives null while the page is loading.
    pub fn evaluate(&mut self, expression: &str) -> Json {
        self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))["result"]["value"]
            .take()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)))
            .as_str()
            .unwrap_or_default()
            .into()
    }

    #[track_caller]
    pub fn await_text(&mut self, selector: &str, text: &str) {
        let seen = lab::command::until(text, || self.text(selector).contains(text).then_some(()));
        assert!(seen.is_ok(), "never saw {text:?} in {selector} of:\n{}\n{:?}", self.text("body"), self.errors);
    }

    /// The first link or button in `selector` that has this text.
    #[track_caller]
    pub fn click(&mut self, selector: &str, text: &str) {
        self.await_text(selector, text);
        let links = format!("[...document.querySelector({}).querySelectorAll('a, button')]", json!(selector));
        self.evaluate(&format!("{links}.find((link) => link.innerText.includes({})).click()", json!(text)));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends when its pipe is closed.
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}
