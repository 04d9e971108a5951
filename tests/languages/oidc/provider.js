// An OpenID Certified provider on loopback, which requires PKCE and knows one client. It prints its issuer.
import { createServer } from "node:http";
import Provider from "oidc-provider";

const { client, claims } = JSON.parse(process.argv[2]);
const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [client],
    pkce: { required: () => true },
    claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
    cookies: { keys: ["dummy-cookie-key"] },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...claims }) }),
  });
  server.on("request", provider.callback());
  console.log(`issuer ${issuer}`);
});
