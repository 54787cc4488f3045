# frozen_string_literal: true

require "test/unit"

class TestFiberZlibWakeup < Test::Unit::TestCase
  def test_a_wake_up_does_not_fail_a_streaming_inflate
    require "zlib"
  rescue LoadError
    omit "needs zlib"
  else
    text = Random.new(1).bytes(100_000).unpack1("H*")
    chunks = Zlib.deflate(text).scan(/.{1,16384}/mn)
    inflating = Thread.new do
      Array.new(30) do
        stream = Zlib::Inflate.new
        chunks.map { |chunk| stream.inflate(chunk) }.join == text
      end
    end
    begin
      inflating.run while inflating.alive?
    rescue ThreadError
      nil # it has just ended
    end
    assert_equal [true], inflating.value.uniq
  end
end
