# frozen_string_literal: true

require "nokogiri"
require_relative "native_helper"

# libxml2 has one error handler for each native thread, and keeps the main thread's apart from the others'.
class TestNokogiri < NativeTest
  NAMES = %w[alice bob carol dave].freeze

  class Messages < Nokogiri::XML::SAX::Document
    def list = @list ||= []
    def error(message) = list << message
  end

  # Each reads an IO, and returns the messages of its errors.
  PARSERS = {
    "DOM" => ->(io) { Nokogiri::XML(io).errors.map(&:message) },
    "strict DOM" => lambda do |io|
      Nokogiri::XML(io, &:strict) && []
    rescue Nokogiri::XML::SyntaxError => error
      [error.message]
    end,
    "SAX" => ->(io) { Messages.new.tap { |messages| Nokogiri::XML::SAX::Parser.new(messages).parse_io(io) }.list },
    "Reader" => lambda do |io|
      reader = Nokogiri::XML::Reader.from_io(io)
      nil while reader.read
      []
    rescue Nokogiri::XML::SyntaxError
      reader.errors.map(&:message)
    end,
    "HTML" => ->(io) { Nokogiri::HTML4(io, nil, "UTF-8").errors.map(&:message) },
    "HTML SAX" => ->(io) { Messages.new.tap { |messages| Nokogiri::HTML4::SAX::Parser.new(messages).parse_io(io, "UTF-8") }.list }
  }.freeze

  # An IO that gives the start of a document at once. The rest, with an error that holds the name, comes after the block.
  class Source
    def initialize(name, &pause)
      @parts = ["<p>#{" " * 100}", "</#{name}></p>"]
      @pause = pause
    end

    def read(_length)
      @pause.call if @parts.one?
      @parts.shift
    end
  end

  { "the main thread" => true, "another thread" => false }.each do |place, main_thread|
    PARSERS.each do |kind, parser|
      compare("#{kind} parsers that wait keep their errors on #{place}", main_thread:) do
        assert_own_errors [parser] * 4
      end
    end

    compare("different parsers that wait keep their errors on #{place}", main_thread:) do
      assert_own_errors PARSERS.values_at("DOM", "SAX", "Reader", "HTML")
    end

    compare("parsers that compute keep their errors on #{place}", main_thread:) do
      parser = PARSERS.fetch("DOM")
      results = strands(4) { |index| Array.new(10) { parser.call(Source.new(NAMES[index]) { compute }) }.uniq }
      assert_equal(NAMES.map { |name| [alone(parser, name)] }, results.map(&:value))
    end

    compare("the main program of #{place} parses beside others", main_thread:) do
      parser = PARSERS.fetch("DOM")
      other = nil
      gate = Thread::Queue.new
      own = parser.call(Source.new("alice") do
        other = strand { parser.call(Source.new("bob") { gate.pop }) }
        wait_until { gate.num_waiting == 1 }
      end)
      gate.close
      assert_equal [alone(parser, "alice"), alone(parser, "bob")], [own, other.value]
    end

    compare("a search on #{place} leaves the errors of a waiting parser alone", main_thread:) do
      parser = PARSERS.fetch("DOM")
      reader, writer = IO.pipe
      writer << "<p>#{" " * 8000}"
      waiting = strand { parser.call(reader) }
      wait_until { !reader.wait_readable(0) }
      strand { assert_raises(Nokogiri::XML::XPath::SyntaxError) { Nokogiri::XML("<p/>").xpath("//[") } }.join
      (writer << "</alice></p>").close
      assert_equal ["alice"], waiting.value.join.scan(Regexp.union(NAMES))
    end

    compare("a killed parser on #{place} leaves the errors of another alone", main_thread:) do
      parser = PARSERS.fetch("DOM")
      gate = Thread::Queue.new
      killed, kept = strands(2) { |index| parser.call(Source.new(NAMES[index]) { gate.pop }) }
      wait_until { gate.num_waiting == 2 }
      killed.kill.join
      gate.close
      assert_equal alone(parser, "bob"), kept.value
    end
  end

  private

  def alone(parser, name)
    parser.call(Source.new(name) { nil }).tap { |messages| assert_includes messages.join, name }
  end

  # All the parsers are in the middle of their documents at once, and end in an order that is not a stack's.
  def assert_own_errors(parsers)
    expected = parsers.zip(NAMES).map { |parser, name| alone(parser, name) }
    gates = Array.new(4) { Thread::Queue.new }
    parsing = strands(4) { |index| parsers[index].call(Source.new(NAMES[index]) { gates[index].pop }) }
    wait_until { gates.all? { |gate| gate.num_waiting == 1 } }
    [0, 2, 3, 1].each { |index| gates[index].close && parsing[index].join }
    assert_equal expected, parsing.map(&:value)
  end
end
