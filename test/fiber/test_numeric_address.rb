# frozen_string_literal: true

require "test/unit"
require "socket"

class TestFiberNumericAddress < Test::Unit::TestCase
  def test_formatting_lets_no_other_thread_run
    address = Addrinfo.tcp("127.0.0.1", 80)
    gate = Thread::Queue.new
    ran = false
    other = Thread.new { ran = gate.pop }
    Thread.pass until other.stop?
    gate << true
    assert_equal [["127.0.0.1", 80], false], [address.ip_unpack, ran]
  ensure
    other&.join
  end
end
