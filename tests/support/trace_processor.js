// Runs the Perfetto UI's engine worker under Node, with its RPC bytes on stdin and stdout.
const fs = require("fs");
const path = require("path");

const read = (file) => fs.readFileSync(path.join(process.argv[2], path.basename(file)));
class Request {
  open(_, url) { this.url = url; }
  send() { this.response = read(this.url); }
}
const say = (line) => /mprotect|Loading trace|^\s*$/.test(line) || console.error(line);
const worker = { location: { href: "file:///engine_bundle.js" } };
const globals = {
  self: worker,
  XMLHttpRequest: Request,
  WorkerGlobalScope: class {},
  process: undefined, // or the bundle would look for Node's modules
  console: { log: say, warn: say, error: say },
};
new Function(...Object.keys(globals), read("engine_bundle.js").toString())(...Object.values(globals));

const port = { postMessage: (bytes) => process.stdout.write(Buffer.from(bytes)) };
worker.onmessage({ data: port });
setImmediate(() => process.stdin.on("data", (bytes) => port.onmessage({ data: bytes })));
