async function signIn(token) {
  try {
    await post("sign-in", { token });
  } catch (error) {
    byId("problem").textContent = error.message;
    return;
  }
  const next = new URL(byId("sign-in").dataset.next, root);
  location.replace(next.href.startsWith(root.href) ? next : root);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("token").value);
});

// A sign-in link carries its token after the #, because browsers do not send that part to any server or proxy.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  history.replaceState(null, "", location.pathname + location.search);
  signIn(linked);
}
