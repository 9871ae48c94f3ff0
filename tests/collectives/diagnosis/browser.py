"""Open a report in Chromium, and use it as a person does."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from tests.support import needs


def start_chromium(profile):
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    needs(all(programs), "the report is tested in chromium, with chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    quiet = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    flags = ["headless", "no-first-run", f"user-data-dir={profile}", "window-size=1200,2000"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", *(f"disable-{each}" for each in quiet)]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(programs[1]))


class Report:
    def __init__(self, driver, path):
        self.driver = driver
        driver.get(path.as_uri())
        self.wait(lambda: self.all(".drawn") or self.check_console())

    def check_console(self):
        """A script's error, or a request that the page's policy blocked, appears there."""
        assert self.driver.get_log("browser") == []

    def wait(self, condition):
        return WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.textContent)"
        return self.driver.execute_script(script, selector)

    def press(self, label):
        next(each for each in self.all("button") if each.text == label).click()

    def type_ranks(self, text):
        self.one("[name=ranks]").clear()
        self.one("[name=ranks]").send_keys(text)

    def choose_group(self, label):
        Select(self.one("[name=group]")).select_by_visible_text(label)

    def mouse_at(self, element, x=0, y=0):
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        return webdriver.ActionChains(self.driver, 50).move_to_element_with_offset(element, x, y)

    def hover(self, element):
        """Return the text that appears."""
        self.mouse_at(element).perform()
        return self.wait(lambda: self.texts(".hovertext"))[0]

    @property
    def status(self):
        return self.one("[role=status]").text

    @property
    def rows(self):
        """The labels of the timeline's rows, from the top."""
        ticks = sorted(self.all(".timeline .ytick"), key=lambda each: each.rect["y"])
        return [each.text for each in ticks]

    @property
    def time_range(self):
        script = "return arguments[0].layout.xaxis.range"
        return self.driver.execute_script(script, self.one(".timeline .plot"))

    def red_labels(self, selector):
        return self.texts(f"{selector} tspan[style*='c4232c']")

    def overlapping(self, selector):
        """Return the texts of the elements that cover a part of another."""
        script = """
            const all = [...document.querySelectorAll(arguments[0])];
            const boxes = all.map((each) => each.getBoundingClientRect());
            const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right
                && a.top + 1 < b.bottom && b.top + 1 < a.bottom;
            return all.filter((_, i) => boxes.some((other) => meet(boxes[i], other)))
                .map((each) => each.textContent);
        """
        return self.driver.execute_script(script, selector)
