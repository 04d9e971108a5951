"""Small apps, written in the ways that people write them. Each takes a URL, and returns the function that makes a call.

The decorator above each says what it should be read as: its layers, and how precise their figures are.
"""

import asyncio
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import aiohttp
import anthropic
import anyio
import backoff
import boto3
import httpx
import openai
import requests
import stamina
import tenacity
import urllib3
from botocore.config import Config
from requests.adapters import HTTPAdapter
from tenacity import retry, retry_if_exception_type, stop_after_attempt

import stormwatch

APPS = {}
MESSAGES = [{"role": "user", "content": "hi"}]
RETRIES = 2


def reads_as(layers, precision="exact"):
    def register(make):
        APPS[make.__name__] = SimpleNamespace(make=make, layers=layers, precision=precision)
        return make

    return register


def sdk(url, **options):
    client = openai.OpenAI(base_url=url, api_key="dummy", http_client=httpx.Client(verify=False), **options)
    return lambda **more: client.chat.completions.create(**{"model": "big", "messages": MESSAGES} | more)


def async_sdk(url):
    async def ask():
        transport = httpx.AsyncClient(verify=False)
        async with openai.AsyncOpenAI(base_url=url, api_key="dummy", http_client=transport, max_retries=1) as client:
            return await client.chat.completions.create(model="big", messages=MESSAGES)

    return ask


def session(**retries):
    made = requests.Session()
    made.mount("http://", HTTPAdapter(max_retries=urllib3.Retry(**retries)))
    return made


@cache
def aws():
    return boto3.Session(aws_access_key_id="dummy", aws_secret_access_key="dummy", region_name="us-east-1")


@reads_as("OpenAI SDK 3")
def sdk_alone(url):
    return sdk(url)


@reads_as("Anthropic SDK 5")
def sdk_with_options(url):
    client = anthropic.Anthropic(base_url=url, api_key="dummy")
    return lambda: client.with_options(max_retries=4).messages.create(model="big", max_tokens=8, messages=MESSAGES)


@reads_as("tenacity 5 × OpenAI SDK 3")
def tenacity_around_sdk(url):
    return retry(stop=stop_after_attempt(5) | tenacity.stop_after_delay(3600))(sdk(url))


@reads_as("tenacity 1 × OpenAI SDK 3")
def tenacity_for_another_error(url):
    return retry(stop=stop_after_attempt(5), retry=retry_if_exception_type(requests.RequestException))(sdk(url))


@reads_as("tenacity 4 × OpenAI SDK 3")
def tenacity_only_for_rate_limits(url):
    return retry(stop=stop_after_attempt(4), retry=retry_if_exception_type(openai.RateLimitError))(sdk(url))


@reads_as("tenacity 1 × tenacity 2 × OpenAI SDK 3")
def retry_error_is_not_retried(url):
    inner = retry(stop=stop_after_attempt(2))(sdk(url))
    return retry(stop=stop_after_attempt(4), retry=retry_if_exception_type(openai.APIError))(inner)


@reads_as("tenacity 1 × OpenAI SDK 3")
def error_swallowed_inside_tenacity(url):
    ask = sdk(url)

    @retry(stop=stop_after_attempt(5))
    def answer():
        try:
            return ask()
        except openai.APIError as error:
            print(error)
            return None

    return answer


class BusyError(Exception):
    pass


@reads_as("tenacity 2 × OpenAI SDK 3")
def error_translated_for_tenacity(url):
    ask = sdk(url)

    @retry(stop=stop_after_attempt(2), retry=retry_if_exception_type(BusyError))
    def answer():
        try:
            return ask()
        except openai.APIStatusError as error:
            raise BusyError from error

    return answer


@reads_as("tenacity 2 × OpenAI SDK 3", "at_most")
def tenacity_with_a_predicate(url):
    return retry(stop=stop_after_attempt(2), retry=tenacity.retry_if_exception(lambda error: True))(sdk(url))


@reads_as("tenacity 1 × OpenAI SDK 3", "at_least")
def tenacity_with_its_own_stop(url):
    return retry(stop=lambda state: state.attempt_number > 1)(sdk(url))


@reads_as("tenacity inf × OpenAI SDK 3")
def bare_tenacity(url):
    return retry(sdk(url))


@reads_as("tenacity 2 × OpenAI SDK 3")
def tenacity_block(url):
    ask = sdk(url)

    def answer():
        for attempt in tenacity.Retrying(stop=stop_after_attempt(2)):
            with attempt:
                ask()

    return answer


@reads_as("tenacity 3 × OpenAI SDK 2")
def attempt_in_a_new_task(url):
    ask = async_sdk(url)

    @retry(stop=stop_after_attempt(3))
    async def answer():
        return await asyncio.wait_for(ask(), 600)

    return answer


@reads_as("tenacity 2 × OpenAI SDK 3")
def attempt_sent_to_a_thread(url):
    ask = sdk(url)

    @retry(stop=stop_after_attempt(2))
    async def answer():
        return await asyncio.to_thread(ask)

    return answer


@reads_as("loop 2 × OpenAI SDK 3")
def attempt_in_a_thread_of_anyio(url):
    ask = sdk(url)

    async def answer():
        for _ in range(2):
            with suppress(openai.APIError):
                return await anyio.to_thread.run_sync(ask)
        return None

    return answer


@reads_as("loop 2 × OpenAI SDK 3")
def attempt_in_a_pool(url):
    ask = sdk(url)

    def answer():
        with ThreadPoolExecutor(1) as pool:
            for _ in range(2):
                with suppress(openai.APIError):
                    return pool.submit(ask).result()
        return None

    return answer


@reads_as("stamina 3 × OpenAI SDK 2")
def stamina_around_async_sdk(url):
    return stamina.retry(on=openai.APIError, attempts=3, timeout=600, wait_initial=0, wait_jitter=0)(async_sdk(url))


@reads_as("stamina 4")
def stamina_block(url):
    def fetch():
        for attempt in stamina.retry_context(on=httpx.HTTPError, attempts=4, timeout=None, wait_max=0):
            with attempt:
                httpx.get(url, verify=False).raise_for_status()

    return fetch


@reads_as("backoff 2 × urllib3 Retry 4")
def backoff_around_urllib3(url):
    http = session(total=3, status_forcelist=[429, 503])

    @backoff.on_exception(backoff.constant, requests.RequestException, max_tries=2, interval=0)
    def fetch():
        return http.get(url, timeout=60)

    return fetch


@reads_as("backoff 3 × OpenAI SDK 2")
def async_backoff(url):
    return backoff.on_exception(backoff.expo, openai.APIError, max_tries=3, factor=0)(async_sdk(url))


@reads_as("tenacity 3 × urllib3 Retry 4")
def layers_for_different_faults(url):
    http = session(total=3, respect_retry_after_header=False)

    @retry(stop=stop_after_attempt(3), retry=retry_if_exception_type(requests.HTTPError))
    def fetch():
        response = http.get(url, timeout=60)
        response.raise_for_status()
        return response.json()

    return fetch


@reads_as("urllib3 Retry 6")
def post_is_retried_only_to_connect(url):
    return lambda: session(total=5, status_forcelist=[503]).post(url, json={})


@reads_as("tenacity 3")
def status_is_never_raised(url):
    @retry(stop=stop_after_attempt(3))
    def fetch():
        return requests.get(url).text

    return fetch


@reads_as("tenacity 2 × httpx transport 2")
def httpx_transport(url):
    client = httpx.Client(transport=httpx.HTTPTransport(retries=1, verify=False))
    return retry(stop=stop_after_attempt(2))(lambda: client.get(url))


@reads_as("httpx transport 1", "at_least")
def own_transport(url):
    class Stubborn(httpx.HTTPTransport):
        def handle_request(self, request):
            for _ in range(3):
                if (response := super().handle_request(request)).status_code < 400:
                    break
                response.read()
            return response

    return lambda: httpx.Client(transport=Stubborn(verify=False)).get(url)


@reads_as("tenacity 3")
def aiohttp_under_tenacity(url):
    @retry(stop=stop_after_attempt(3), retry=retry_if_exception_type(aiohttp.ClientError))
    async def fetch():
        async with aiohttp.ClientSession() as http, http.post(url) as response:
            response.raise_for_status()
            return await response.json()

    return fetch


@reads_as("botocore 3")
def botocore_standard(url):
    client = aws().client("sqs", endpoint_url=url, config=Config(retries={"mode": "standard"}))
    return client.list_queues


@reads_as("tenacity 2 × botocore 5")
def botocore_legacy(url):
    client = aws().client("sqs", endpoint_url=url, config=Config(retries={"mode": "legacy"}))
    return retry(stop=stop_after_attempt(2))(lambda: client.list_queues())


@reads_as("stormwatch.retry 2")
def own_decorator(url):
    return stormwatch.retry(target=url, attempts=2, wait_initial=0.001, wait_max=0.002)(sdk(url))


@reads_as("loop 3 × OpenAI SDK 3")
def loop_with_a_constant(url):
    ask = sdk(url)

    def answer():
        for attempt in range(RETRIES + 1):
            try:
                return ask()
            except (openai.APIStatusError, openai.APIConnectionError):
                if attempt == RETRIES:
                    raise
        return None

    return answer


@reads_as("loop 4")
def loop_over_statuses(url):
    @dataclass(slots=True)
    class Client:
        tries: int

        def fetch(self):
            for _ in range(self.tries):
                response = requests.get(url)
                if response.status_code in (429, 503):
                    continue
                return response.json()
            raise BusyError

    return Client(4).fetch


@reads_as("loop 2 × OpenAI SDK 3")
def loop_with_a_counter(url):
    ask = sdk(url)

    def answer(most=2):
        tries = 0
        while tries < most:
            try:
                ask()
                break
            except Exception:
                tries += 1

    return answer


@reads_as("loop 3 × OpenAI SDK 3")
def loop_over_delays(url):
    ask = sdk(url)

    def answer():
        for delay in (0, 0.001, 0.002):
            time.sleep(delay)
            try:
                reply = ask()
            except openai.OpenAIError:
                continue
            else:
                return reply
        return None

    return answer


@reads_as("loop inf × OpenAI SDK 3")
def endless_loop(url):
    ask = sdk(url)

    def answer():
        while True:
            try:
                return ask()
            except openai.APIError:
                time.sleep(0.001)

    return answer


@reads_as("loop inf × OpenAI SDK 3")
def loop_until_a_flag(url):
    ask = sdk(url)

    def answer():
        done = False
        while not done:
            try:
                ask()
                done = True
            except openai.APIError:
                pass

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def loop_that_counts_down(url):
    ask = sdk(url)

    def answer(left=2):
        while True:
            try:
                return ask()
            except openai.APIError:
                left -= 1
                if not left:
                    raise

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def loop_with_a_computed_limit(url):
    ask = sdk(url)

    def answer():
        for _ in itertools.repeat(None, int("2")):
            with suppress(openai.APIError):
                return ask()
        return None

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def loop_around_a_function_that_returns_none(url):
    ask = sdk(url)

    def attempt():
        try:
            return ask()
        except openai.APIError:
            return None

    def answer():
        reply, tries = None, iter("12")
        while reply is None and next(tries, None):
            reply = attempt()

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def recursion(url):
    ask = sdk(url)

    def answer(left=1):
        try:
            return ask()
        except openai.APIError:
            return answer(left - 1) if left else None

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def second_try_in_the_handler(url):
    ask = sdk(url)

    def answer():
        try:
            return ask()
        except openai.APIError:
            return ask()

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def job_put_back_on_its_queue(url):
    ask = sdk(url)

    def work():
        jobs, failures = queue.SimpleQueue(), 0
        jobs.put("job")
        while not jobs.empty() and failures < 2:
            job = jobs.get()
            try:
                ask(user=job)
            except openai.APIError:
                failures += 1
                jobs.put(job)

    return work


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def item_kept_until_it_is_sent(url):
    ask = sdk(url)

    def work():
        pending, failures = ["job"], []
        while pending and len(failures) < 2:
            try:
                ask(user=pending[0])
                pending.pop(0)
            except openai.APIError as error:
                failures.append(error)

    return work


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def loop_without_source(url):
    source = "def answer():\n for _ in range(2):\n  try: return ask()\n  except Exception: pass"
    exec(source, names := {"ask": sdk(url), "__name__": "generated"})
    return names["answer"]


@reads_as("loop 3 × OpenAI SDK 3")
def loop_that_gives_up_in_its_handler(url):
    ask = sdk(url)

    def answer():
        tries = 0
        while True:
            try:
                return ask()
            except openai.APIError:
                tries += 1
                if tries > RETRIES:
                    raise

    return answer


@reads_as("loop 3 × OpenAI SDK 3")
def own_decorator_with_a_loop(url):
    def retried(function, retries):
        def wrapper(*arguments):
            made = 0
            while True:
                try:
                    return function(*arguments)
                except Exception:
                    if made == retries:
                        raise
                    made += 1

        return wrapper

    return retried(sdk(url), 2)


@reads_as("loop 1", "at_least")
def call_in_the_test_of_a_loop(url):
    def fetch():
        while requests.get(url).status_code != 200:
            time.sleep(0.001)

    return fetch


@reads_as("loop 2 × OpenAI SDK 3")
def loop_with_its_own_context_manager(url):
    ask = sdk(url)

    @contextmanager
    def ignoring_errors():
        with suppress(Exception):
            yield

    def answer():
        for _ in range(2):
            with ignoring_errors():
                return ask()
        return None

    return answer


@reads_as("loop 2 × OpenAI SDK 3")
def rounds_over_the_items_that_failed(url):
    ask = sdk(url)

    def work():
        pending = ["job"]
        for _ in range(2):
            failed = []
            for job in pending:
                try:
                    ask(user=job)
                except openai.APIError:
                    failed.append(job)
            pending = failed
            if not pending:
                break

    return work


@reads_as("loop 1 × OpenAI SDK 2", "at_least")
def errors_gathered_as_results(url):
    ask = async_sdk(url)

    async def work():
        pending = ["job"]
        while pending:
            results = await asyncio.gather(*(ask() for _ in pending), return_exceptions=True)
            pending = [each for each in results if isinstance(each, Exception)]

    return work


@reads_as("tenacity 2 × OpenAI SDK 2", "at_most")
def attempt_in_an_anyio_task_group(url):
    ask = async_sdk(url)

    @retry(stop=stop_after_attempt(2))
    async def answer():
        async with anyio.create_task_group() as group:
            group.start_soon(ask)

    return answer


@reads_as("LangChain with_retry 2 × OpenAI SDK 3")
def langchain_with_retry(url):
    from langchain_core.runnables import RunnableLambda

    ask = sdk(url)
    chain = RunnableLambda(str) | RunnableLambda(lambda text: ask()).with_retry(
        stop_after_attempt=2, wait_exponential_jitter=False
    )
    return lambda: chain.invoke("hi")


@reads_as("OpenAI SDK 3")
def loop_over_items(url):
    ask = sdk(url)

    def work():
        results, failed = [], []
        for number in range(1):
            try:
                results.append(ask(user=str(number)))
            except openai.APIError:
                failed.append(number)
                continue
        return results

    return work


@reads_as("OpenAI SDK 3")
def agent_loop_that_an_error_ends(url):
    ask = sdk(url)

    def work():
        try:
            for _ in range(10):
                if ask().choices[0].finish_reason == "stop":
                    break
        except openai.APIError:
            pass

    return work


@reads_as("OpenAI SDK 3")
def loop_for_bad_answers_only(url):
    ask = sdk(url)

    def answer():
        for _ in range(10):
            try:
                return ask().choices[0].message.content.strip()
            except (AttributeError, ValueError):
                continue
        return None

    return answer


@reads_as("OpenAI SDK 3")
def worker_that_takes_the_next_job(url):
    ask = sdk(url)

    def work():
        jobs = iter(["job", None])
        while True:
            job = next(jobs)
            if job is None:
                return
            try:
                print(ask(user=job).id)
            except Exception as error:
                print(error)

    return work


@reads_as("")
def paging(url):
    def fetch_all():
        following = url
        while following:
            response = requests.get(following, timeout=60)
            response.raise_for_status()
            following = response.json().get("next")

    return fetch_all


@reads_as("loop 1", "at_least")
def first_attempt_before_the_loop(url):
    def fetch():
        response, tries = requests.get(url), 0
        while not response.ok and tries < 2:
            response, tries = requests.get(url), tries + 1

    return fetch


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def second_try_after_the_handler(url):
    ask = sdk(url)

    def answer():
        with suppress(openai.APIError):
            return ask()
        return ask()

    return answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def helper_that_calls_back(url):
    ask = sdk(url)

    class Client:
        def later(self):
            return self.answer(is_last=True)

        def answer(self, is_last=False):
            try:
                return ask()
            except openai.APIError:
                return None if is_last else self.later()

    return Client().answer


@reads_as("loop 1 × OpenAI SDK 3", "at_least")
def loop_until_an_attribute_is_set(url):
    ask = sdk(url)

    class Job:
        done = False

        def attempt(self):
            with suppress(openai.APIError):
                ask()
                self.done = True

        def run(self):
            while not self.done:
                self.attempt()

    return lambda: Job().run()


@reads_as("loop 1", "at_least")
def attempts_in_a_generator(url):
    def fetch():
        return any(requests.get(url).ok for _ in range(2))

    return fetch


@reads_as("loop 2")
def attempt_in_a_joined_thread(url):
    def fetch():
        for _ in range(2):
            replies = []
            thread = threading.Thread(target=lambda into=replies: into.append(requests.get(url)))
            thread.start()
            thread.join()
            if replies[0].ok:
                return

    return fetch


@reads_as("loop 3")
def loop_that_gives_up_before_its_range_ends(url):
    def fetch():
        for attempt in range(100):
            try:
                return requests.get(url).raise_for_status()
            except requests.HTTPError:
                if attempt >= RETRIES:
                    raise
        return None

    return fetch


@reads_as("loop 3")
def loop_over_a_count(url):
    def fetch():
        for attempt in itertools.count(1):
            try:
                return requests.get(url).raise_for_status()
            except requests.HTTPError:
                if attempt > RETRIES:
                    raise
        return None

    return fetch


@reads_as("")
def failed_job_is_set_aside(url):
    dead_letters, cache = queue.SimpleQueue(), {}

    def work(job="job"):
        try:
            requests.get(url, params=job).raise_for_status()
        except requests.HTTPError:
            dead_letters.put(job)
            cache.get(job)

    return work


def on_failed_status(function):
    statuses = retry_if_exception_type((requests.HTTPError, httpx.HTTPStatusError))
    return retry(stop=stop_after_attempt(2), retry=statuses)(function)


@reads_as("tenacity 2")
def status_raised_in_a_lambda(url):
    return on_failed_status(lambda: requests.get(url).raise_for_status())


@reads_as("tenacity 2")
def status_raised_by_a_hook_of_httpx(url):
    client = httpx.Client(verify=False, event_hooks={"response": [httpx.Response.raise_for_status]})
    return on_failed_status(lambda: client.get(url))


@reads_as("tenacity 2")
def status_raised_by_a_hook_of_requests(url):
    hooks = {"response": lambda response, **options: response.raise_for_status()}
    return on_failed_status(lambda: requests.get(url, hooks=hooks))


@reads_as("tenacity 2", "at_most")
def status_raised_by_a_helper_module(url):
    helpers = SimpleNamespace(check=lambda response: response.raise_for_status())

    @on_failed_status
    def fetch():
        helpers.check(requests.get(url))

    return fetch


@reads_as("")
def second_try_only_with_a_new_token(url):
    def fetch():
        response = requests.get(url)
        if response.status_code == 401:
            response = requests.get(url)
        return response

    return fetch
