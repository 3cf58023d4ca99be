// Hand the trace to Perfetto's UI in a new tab. A page opened from a file cannot read its neighbours, so the trace is
// either inside the page or chosen by the reader.
{
  const [toggle, panel, address, go, status, picker, embedded] =
    ["perfetto", "opener", "perfetto-ui", "perfetto-go", "perfetto-status", "trace-file", "trace"].map((id) => document.getElementById(id));
  const PATIENCE_MS = 20000;
  let stop = () => {};

  const traceBytes = () => {
    if (!embedded) return picker.files[0].arrayBuffer();
    const packed = Uint8Array.from(atob(embedded.textContent), (character) => character.charCodeAt(0));
    return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
  };

  toggle.onclick = () => {
    panel.hidden = !panel.hidden;
    toggle.setAttribute("aria-expanded", !panel.hidden);
  };

  go.onclick = () => {
    stop();
    if (!embedded && !picker.files.length) return void (status.value = "Choose the trace's file first.");
    if (!address.checkValidity() || !/^https?:/i.test(address.value)) {
      return void (status.value = "The address must start with http:// or https://.");
    }
    const url = new URL(address.value), origin = url.origin, route = url.hash || "#!/";
    url.hash = `${route}${route.includes("?") ? "&" : "?"}${go.dataset.startup}`;
    const tab = window.open(url), since = Date.now();
    if (!tab) return void (status.value = "The browser blocked the new tab. Allow pop-ups for this page.");
    status.value = "Waiting for Perfetto…";
    const timer = setInterval(() => {
      if (tab.closed) {
        status.value = "Perfetto's tab closed before it answered.";
        return stop();
      }
      if (Date.now() - since > PATIENCE_MS) status.value = "No answer from Perfetto yet. Check its address, and the network.";
      tab.postMessage("PING", "*"); // until it has loaded, the tab's origin is not yet Perfetto's
    }, 200);
    const answered = async (event) => {
      if (event.source !== tab || event.origin !== origin || event.data !== "PONG") return;
      stop();
      try {
        const buffer = await traceBytes();
        tab.postMessage({ perfetto: { buffer, title: document.title, fileName: "trace.pftrace" } }, origin, [buffer]);
        status.value = "Sent. See the new tab.";
      } catch (problem) {
        status.value = `Cannot read the trace (${problem.message}). Use tracemerge view instead.`;
      }
    };
    addEventListener("message", answered);
    stop = () => {
      clearInterval(timer);
      removeEventListener("message", answered);
    };
  };
}
