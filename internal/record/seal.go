package record

import (
	"crypto/aes"
	"crypto/cipher"

	"github.com/klauspost/compress/s2"
)

const (
	sealOverhead = 12 + 16 // nonce and tag
	// Below compressFrom, compression saves too little for its time.
	compressFrom = 1024
	maxAnswer    = 32 << 20
)

// The first byte of the plaintext. The values are part of the record format.
const (
	codecNone = 0
	codecS2   = 1
)

// Seal returns a finished record whose answer only id opens.
func Seal(id *Identity, state State, fingerprint Fingerprint, answer []byte) []byte {
	return (&Record{State: state, Fingerprint: fingerprint}).Seal(id, answer)
}

// Seal returns the stored form of r with an answer that only id opens.
func (r *Record) Seal(id *Identity, answer []byte) []byte {
	codec := byte(codecNone)
	if len(answer) >= compressFrom {
		compressed := Scratch()
		defer compressed.Free()
		//nolint:staticcheck // S2 is part of the record format, which older servers must read
		if compressed.Bytes = s2.Encode(compressed.Bytes, answer); len(compressed.Bytes) < len(answer) {
			codec, answer = codecS2, compressed.Bytes
		}
	}
	header := r.header(sealOverhead + 1 + len(answer))
	plain := append(append(header[len(header):], codec), answer...) // which is sealed in place
	return id.cipher().Seal(header, nil, plain, header)
}

// Open returns the answer in a finished record that is not a marker.
func (r *Record) Open(id *Identity) ([]byte, error) {
	plain, err := id.cipher().Open(nil, nil, r.Sealed, r.header(0))
	if err != nil || len(plain) == 0 {
		return nil, ErrUnreadable
	}
	switch plain[0] {
	case codecNone:
		return plain[1:], nil
	case codecS2:
		if size, err := s2.DecodedLen(plain[1:]); err != nil || size > maxAnswer {
			break
		}
		if answer, err := s2.Decode(nil, plain[1:]); err == nil {
			return answer, nil
		}
	}
	return nil, ErrUnreadable
}

// KeepCipher is for an identity that will seal several answers. It must come before any of them.
func (id *Identity) KeepCipher() { id.kept = id.cipher() }

func (id *Identity) cipher() cipher.AEAD {
	if id.kept != nil {
		return id.kept
	}
	key := id.derive(forSealing, nil)
	// These fail only on the key's size and the kind of cipher, both fixed here.
	block, _ := aes.NewCipher(key[:])
	gcm, _ := cipher.NewGCMWithRandomNonce(block)
	return gcm
}
