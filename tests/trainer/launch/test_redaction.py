import random
import string
import textwrap

import pytest

from meshwright.events import Result
from meshwright.launch.redaction import Redactor
from meshwright.spec.credentials import hide_credentials

SECRET = "".join(random.Random(0).choices(string.ascii_letters, k=900))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"bad key {SECRET}.", "bad key [KEY]."),
        (f"bad key {SECRET[:440]}...", "bad key [KEY]..."),
        (f"'{SECRET[:24]}...{SECRET[-23:]}'", "'[KEY]...[KEY]'"),
        (textwrap.fill(SECRET[:160], 80), "[KEY]\n[KEY]"),
        ("no key here", "no key here"),
    ],
)
def test_a_secret_goes_even_where_a_library_has_cut_or_wrapped_it(text, shown):
    assert Redactor({"KEY": SECRET}).text(text) == shown


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ada:p%40ss@host/simple", "https://[CREDENTIALS]@host/simple"),
        ("https://ada:p@ss@host/simple", "https://[CREDENTIALS]@host/simple"),
        ("postgres://ada:ab/c#d+e@host/db", "postgres://[CREDENTIALS]@host/db"),
        ("https://host/#access_token=abc&part=1", "https://host/#access_token=[CREDENTIALS]&part=1"),
        ("git+https://host:8443/a.git@main", "git+https://host:8443/a.git@main"),
        ("git+https://[::1]:8443/a.git@main", "git+https://[::1]:8443/a.git@main"),
        ("a @ git+https://ghp_abc@host/a.git@main", "a @ git+https://[CREDENTIALS]@host/a.git@main"),
        ("https://host/a?X-Amz-Signature=abc&part=1", "https://host/a?X-Amz-Signature=[CREDENTIALS]&part=1"),
        ("git+ssh://git@host/a.git@v1", "git+ssh://git@host/a.git@v1"),
        ("https://ada:${PASSWORD}@host/a", "https://ada:${PASSWORD}@host/a"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
    ],
)
def test_a_url_keeps_all_but_its_credentials(url, shown):
    assert hide_credentials(url) == shown


def test_passwords_from_urls_and_storage_keys_go_though_the_job_does_not_name_them():
    spec = {"environment": {"pip": ["a @ https://ada:open%20sesame@host/a.whl"]}}
    environment = {"AWS_SECRET_ACCESS_KEY": "a-buckets-key", "HTTPS_PROXY": "http://me:for-the-proxy@proxy"}
    text = Redactor.of_job(spec, environment, ()).text("open sesame, a-buckets-key, for-the-proxy")
    assert text == "[CREDENTIALS], [AWS_SECRET_ACCESS_KEY], [CREDENTIALS]"


def test_a_users_name_in_a_url_is_no_secret_elsewhere_but_a_token_in_its_place_is():
    environment = {"DOCKER_HOST": "ssh://jonathan@host", "REPOSITORY": f"https://{SECRET[:40]}@host/a.git"}
    result = Redactor.of_job({}, environment, ()).event(Result(["/home/jonathan/out.npz", SECRET[:40]]))
    assert result == Result(["/home/jonathan/out.npz", "[CREDENTIALS]"])
