// A client that knows only docs/wire-contract.md. details.proto and
// service-config.json are that page's own code blocks.
//
// Usage: node client.js SERVER_PROGRAM PROTO_DIRECTORY...

import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import grpc from '@grpc/grpc-js';
import protoLoader from '@grpc/proto-loader';

const [program, ...includeDirs] = process.argv.slice(2);
const protos = protoLoader.loadSync(['shop/v1/shop.proto', 'details.proto'], {
  includeDirs: [...includeDirs, import.meta.dirname],
  keepCase: true,
  longs: Number,
  defaults: true,
});
const { ShopService } = grpc.loadPackageDefinition(protos).shop.v1;

function details(trailer, type) {
  return trailer
    .get('grpc-status-details-bin')
    .flatMap((status) => protos['google.rpc.Status'].deserialize(status).details)
    .filter((detail) => detail.type_url.endsWith(`/${type}`))
    .map((detail) => protos[type].deserialize(detail.value));
}

async function attempt(client, item, key, replay) {
  const metadata = new grpc.Metadata();
  if (key) metadata.set('idempotency-key', key);
  if (replay) metadata.set('idempotency-replay', 'true');

  const answer = { replayed: false };
  const call = client.PlaceOrder({ item }, metadata, { deadline: Date.now() + 30_000 }, (_, response) => {
    answer.order = response?.order_id;
  });
  call.on('metadata', (header) => (answer.replayed = header.get('idempotency-replayed')[0] === 'true'));
  const [{ code, metadata: trailer }] = await once(call, 'status');
  const delay = details(trailer, 'google.rpc.RetryInfo')[0]?.retry_delay;
  return {
    ...answer,
    code: grpc.status[code],
    reason: details(trailer, 'google.rpc.ErrorInfo').find((info) => info.domain === 'idempotency.v1')?.reason,
    delayMs: delay && delay.seconds * 1000 + delay.nanos / 1e6,
    pushback: trailer.get('grpc-retry-pushback-ms')[0],
  };
}

async function untilSettled(client, item, key, refusals) {
  for (;;) {
    const answer = await attempt(client, item, key, true);
    if (answer.reason !== 'IN_PROGRESS') return answer;
    refusals.push(answer);
    await sleep(answer.delayMs);
  }
}

function expect(what, answer, wanted) {
  const absent = { order: undefined, replayed: false, reason: undefined, delayMs: undefined, pushback: undefined };
  assert.deepEqual(answer, { ...absent, ...wanted }, `${what}: got ${JSON.stringify(answer)}`);
  console.log(`ok: ${what}`);
}

async function expectOneRun(what, order, place) {
  const key = randomUUID();
  const [first, second] = (await Promise.all([place(key), place(key)])).sort((a, b) => a.replayed - b.replayed);
  expect(`${what}: one call runs`, first, { code: 'OK', order });
  expect(`${what}: the other gets its response`, second, { code: 'OK', order, replayed: true });
}

async function check(address) {
  const connect = (options) => new ShopService(address, grpc.credentials.createInsecure(), options);
  const plain = connect({});
  const retrying = connect({ 'grpc.service_config': readFileSync(`${import.meta.dirname}/service-config.json`, 'utf8') });

  const key = randomUUID();
  expect('a first call', await attempt(plain, 'tea', key), { code: 'OK', order: 1 });
  expect('a duplicate', await attempt(plain, 'tea', key), { code: 'ALREADY_EXISTS', reason: 'DUPLICATE' });
  expect('a replay', await attempt(plain, 'tea', key, true), { code: 'OK', order: 1, replayed: true });
  expect('a reused key', await attempt(plain, 'coffee', key), { code: 'INVALID_ARGUMENT', reason: 'KEY_REUSED' });
  expect('no key', await attempt(plain, 'tea'), { code: 'INVALID_ARGUMENT', reason: 'KEY_MISSING' });

  const refusals = [];
  await expectOneRun('own retries', 2, (key) => untilSettled(plain, 'slow', key, refusals));
  expect('a running duplicate', refusals[0], { code: 'ABORTED', reason: 'IN_PROGRESS', delayMs: 250, pushback: '250' });
  await expectOneRun("gRPC's retries", 3, (key) => attempt(retrying, 'slow', key, true));

  expect("a handler's own ALREADY_EXISTS", await attempt(plain, 'taken', randomUUID()), { code: 'ALREADY_EXISTS' });
  // Had gRPC retried it, the error would be marked as replayed.
  expect('a kept error is not retried', await attempt(retrying, 'broken', randomUUID()), { code: 'UNAVAILABLE', pushback: '-1' });
  plain.close();
  retrying.close();
}

const server = spawn(program, { stdio: ['pipe', 'pipe', 'inherit'] });
const { value: address } = await createInterface(server.stdout)[Symbol.asyncIterator]().next();
assert(address, 'the server did not start');
await check(address);
server.stdin.end();
