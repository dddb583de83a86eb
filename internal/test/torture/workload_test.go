package torture

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxAttempts = 4
	// fullTimeout outlasts the wait and the store timeout, but no slow handler.
	fullTimeout = lease
)

// workload is the clients. They work in rounds: load with faults in the middle
// of it, then a sweep in which each of the round's keys must reach its answer.
// A kill or a failover thus excuses only keys of its own round.
type workload struct {
	rig      *rig
	random   *rand.Rand
	workers  int
	patience time.Duration // of a sweep

	ops       atomic.Uint32
	attempts  atomic.Uint32
	abandoned atomic.Uint32 // plain keys that rightly stay unknown
	// loadCalls leaves out the sweeps, during which nothing is broken.
	loadCalls, resumableCalls int

	mu      sync.Mutex
	calls   []call
	stuck   []call // the last of each key that reached no answer
	inDoubt []call // the last of each order whose Once is in doubt

	bookMu sync.Mutex
	book   *orderBook
}

// trail is where one key's attempts went.
type trail struct {
	op opID
	// lives holds, for each server tried, one more than its kills at the first try.
	lives [serverCount]atomic.Int32
	// stored is set once an answer has come from the record. No kill excuses its loss.
	stored atomic.Bool
	// failovers is how many had ended before the first try.
	failovers int32
}

func (w *workload) round(calls int, faults []fault) {
	earlier, start := w.ops.Load(), len(w.calls)
	made := func() int {
		w.mu.Lock()
		defer w.mu.Unlock()
		return len(w.calls) - start
	}
	awaitCalls := func(n int) {
		for made() < n {
			time.Sleep(time.Millisecond)
		}
	}
	trails := make([][]*trail, w.workers)
	var clients sync.WaitGroup
	var over atomic.Bool
	stop := func() {
		over.Store(true)
		clients.Wait()
	}
	defer stop() // a fault that cannot be injected ends the test
	for i := range w.workers {
		random := w.fork()
		clients.Go(func() {
			for !over.Load() {
				if earlier > 0 && random.IntN(20) == 0 {
					w.try(&trail{op: opID(random.Uint32N(earlier))}, w.plan(random))
					continue
				}
				t := &trail{op: opID(w.ops.Add(1) - 1), failovers: w.rig.failovers.Load()}
				trails[i] = append(trails[i], t)
				w.pursue(t, random)
			}
		})
	}
	awaitCalls(calls / 3)
	w.rig.inflict(faults, w.random)
	awaitCalls(calls)
	stop()
	w.loadCalls += made()
	for _, c := range w.calls[start:] {
		if c.op.resumable() {
			w.resumableCalls++
		}
	}

	var sweepers sync.WaitGroup
	deadline := time.Now().Add(w.patience)
	for _, own := range trails {
		random := w.fork()
		sweepers.Go(func() {
			for _, t := range own {
				w.settle(t, random, deadline)
			}
		})
	}
	sweepers.Wait()
}

func (w *workload) fork() *rand.Rand {
	return rand.New(rand.NewPCG(w.random.Uint64(), w.random.Uint64()))
}

// pursue plays one client with a new key.
func (w *workload) pursue(t *trail, random *rand.Rand) {
	var rivals sync.WaitGroup
	defer rivals.Wait()
	if random.IntN(3) == 0 {
		for range 1 + random.IntN(4) {
			p := w.plan(random)
			rivals.Go(func() { w.try(t, p) })
		}
	}
	for range maxAttempts {
		if w.try(t, w.plan(random)).final() {
			break
		}
		time.Sleep(upTo(random, 40*time.Millisecond))
	}
	for random.IntN(2) == 0 {
		w.try(t, w.plan(random))
	}
}

func (w *workload) plan(random *rand.Rand) plan {
	p := plan{server: random.IntN(serverCount), timeout: fullTimeout, replay: random.IntN(2) == 0}
	switch n := random.IntN(100); {
	case n < 12:
		p.ending = released
	case n < 18:
		p.ending = kept
	case n < 20:
		p.ending = panicked
	default:
		p.ending = succeeded
	}
	switch n := random.IntN(1000); {
	case n < 8:
		p.delay = lease + upTo(random, lease/2)
	case n < 300:
		p.delay = upTo(random, 30*time.Millisecond)
	}
	if p.at = effects[random.IntN(len(effects))]; random.IntN(3) == 0 {
		p.mishap = mishap(random.IntN(int(mishapCount)))
	}
	if random.IntN(12) == 0 {
		p.timeout = upTo(random, 20*time.Millisecond)
	}
	return p
}

func (w *workload) try(t *trail, p plan) call {
	t.lives[p.server].CompareAndSwap(0, w.rig.servers[p.server].kills.Load()+1)
	p.attempt = attemptID(w.attempts.Add(1))
	c := w.rig.send(t.op, p)
	if c.fromRecord() {
		t.stored.Store(true)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.calls = append(w.calls, c)
	return c
}

// settle retries until the key has an answer. Whether that is true is for the
// checker to say.
func (w *workload) settle(t *trail, random *rand.Rand, deadline time.Time) {
	for {
		c := w.try(t, plan{ending: succeeded, server: random.IntN(serverCount), timeout: w.patience, replay: true})
		switch {
		case c.final():
			return
		case !t.op.resumable() && c.answer == outcomeUnknown && w.mayHaveLostOutcome(t):
			w.abandoned.Add(1)
			return
		case t.op.resumable() && w.onceInDoubt(c):
			w.giveUp(&w.inDoubt, c)
			return
		case time.Now().After(deadline):
			w.giveUp(&w.stuck, c)
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (w *workload) giveUp(list *[]call, last call) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*list = append(*list, last)
}

func (w *workload) onceInDoubt(c call) bool {
	w.bookMu.Lock()
	defer w.bookMu.Unlock()
	entries, err := w.rig.ledger.entriesFrom(w.book.length)
	if err != nil {
		w.rig.t.Errorf("read the ledger: %v", err)
	}
	w.book.read(entries)
	return w.book.onceInDoubt(c)
}

// mayHaveLostOutcome reports whether a fault can have left a plain key abandoned.
// A failover can do so even to a stored outcome, which does not wait for replicas.
func (w *workload) mayHaveLostOutcome(t *trail) bool {
	return !t.stored.Load() && w.lostServer(t) || t.failovers < w.rig.failovers.Load()
}

// lostServer reports whether a process that the key was sent to has been killed.
func (w *workload) lostServer(t *trail) bool {
	for i, s := range w.rig.servers {
		if life := t.lives[i].Load(); life != 0 && life <= s.kills.Load() {
			return true
		}
	}
	return false
}
