"""Headless browsers that reach only loopback, and the playground in one."""

import contextlib
import os
import shutil
import subprocess

import pytest

from support.files import b64, recorded
from support.media import spoken
from support.server import eventually

ENTER = "\ue007"  # WebDriver's code for the key
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=900,900"
)
# Notes what reaches the loudspeaker and which devices were opened, and lets a test add to the page's request.
SPIES = """
Object.assign(window, {loudest: 0, playing: 0, tracks: [], sent: [], more: {}});
const start = AudioBufferSourceNode.prototype.start, post = window.fetch, send = WebSocket.prototype.send;
const capture = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
AudioBufferSourceNode.prototype.start = function (when) {
  if (this.context !== window.room?.context) {
    window.loudest = this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b), window.loudest);
    window.speaker = this.context;
    window.playing++;
    this.addEventListener("ended", () => window.playing--);
    window.echo?.(this.buffer, when - this.context.currentTime);
  }
  return start.call(this, when);
};
window.fetch = (url, options) => post(url, url.endsWith("chat/completions")
  ? {...options, body: JSON.stringify({...JSON.parse(options.body), ...window.more})} : options);
WebSocket.prototype.send = function (data) {
  window.socket = this;
  window.sent.push(...JSON.parse(data).item?.content ?? []);
  return send.call(this, data);
};
navigator.mediaDevices.getUserMedia = async devices => {
  const stream = await (window.capture ?? capture)(devices, capture);
  window.tracks.push(...stream.getTracks());
  return stream;
};
"""
# A microphone that hears what the test says. No echo canceller stands between.
ROOM = """
window.capture = async (devices, real) => {
  window.room ??= new GainNode(new AudioContext());
  const microphone = new MediaStreamAudioDestinationNode(room.context);
  room.connect(microphone);
  if (devices.video) microphone.stream.addTrack((await real({video: true})).getVideoTracks()[0]);
  await new Promise(resolve => setTimeout(resolve, 200));  // as a person takes to allow it
  return microphone.stream;
};
window.playInRoom = (buffer, delay, gain) => {
  const source = new AudioBufferSourceNode(room.context, {buffer});
  source.connect(new GainNode(room.context, {gain})).connect(room);
  source.start(room.context.currentTime + delay);
  return source;
};
"""
SAY = """
const [wav, done] = arguments;
room.context.decodeAudioData(Uint8Array.from(atob(wav), byte => byte.charCodeAt(0)).buffer)
  .then(buffer => playInRoom(buffer, 0.3, 1).onended = () => setTimeout(done, 300));
"""


def program(name):
    return shutil.which(name) or pytest.fail(f"needs {name} on PATH")


def chromium(*flags, env=None):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in [*QUIET.split(), only_loopback, "--use-fake-ui-for-media-stream", *flags]:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"), env=env))


def firefox(env):
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr")
    options.add_argument("--headless")
    for name in ("network.dns.disabled", "media.navigator.permission.disabled"):
        options.set_preference(name, True)
    options.set_preference("network.proxy.type", 0)
    return webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"), env=env))


@contextlib.contextmanager
def echoing_devices(folder):
    """A sound server whose microphone hears all that its loudspeaker plays. Gives its clients' environment."""
    env = os.environ | {"PULSE_SERVER": f"unix:{folder}/pulse", "PULSE_RUNTIME_PATH": str(folder), "HOME": str(folder)}
    modules = [
        f"module-native-protocol-unix auth-anonymous=1 socket={folder}/pulse",
        "module-null-sink sink_name=speaker rate=48000",
        "module-remap-source master=speaker.monitor source_name=microphone",
    ]
    command = [program("pulseaudio"), "-n", "--exit-idle-time=-1", *(f"--load={module}" for module in modules)]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: not subprocess.run(["pactl", "set-default-source", "microphone"], env=env).returncode)
            yield env
        finally:
            server.terminate()


class Playground:
    def __init__(self, browser, url, room=True):
        self.browser, self.run = browser, browser.execute_script
        browser.get(url)
        eventually(lambda: self["live"].is_displayed() or self["login"].is_displayed())
        self.run(SPIES + ROOM * room)

    def __getitem__(self, id):
        return self.browser.find_element("id", id)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent.trim())", selector)

    def until(self, condition, timeout=120):
        result = eventually(lambda: self["error"].text or condition(), timeout)
        assert self["error"].text == ""
        return result

    def attach(self, *paths):
        self["file"].send_keys("\n".join(map(str, paths)))
        self.until(lambda: paths[-1].name in "".join(self.texts(".file")))

    def ask(self, question, **more):
        self.run("window.more = arguments[0]", more)
        self["question"].send_keys(question + ENTER)

    def answer(self, number=1):
        """Once it has been written and played."""
        self.until(lambda: len(self.texts(".assistant")) >= number and not self["stop"].is_enabled())
        self.until(lambda: not self.texts(".unrendered"))
        return self.texts(".assistant .text")[number - 1]

    def stages(self):
        return self.texts(".assistant:last-child .stage")

    def open_devices(self):
        return self.run("return tracks.filter(track => track.readyState === 'live').length")

    def record(self):
        self["record"].click()
        self.until(lambda: self["record"].text == "Finish recording")

    def call(self):
        self["handsfree"].click()
        self.until(lambda: self["status"].text == "Listening…")

    def say(self, words):
        self.browser.execute_async_script(SAY, b64(recorded(spoken(words))))

    def wait(self, seconds):
        self.browser.execute_async_script("setTimeout(arguments[1], arguments[0])", 1000 * seconds)
